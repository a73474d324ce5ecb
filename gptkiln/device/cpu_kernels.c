/* The loss, RMSNorm, RoPE, SwiGLU and attention for a CPU, fused to make fewer passes over memory than PyTorch does.
 *
 * cpu_kernels.py builds this file when a run starts, and says what each function computes. Arrays are contiguous, and
 * hold float32 or bfloat16. The arithmetic is float32, and no result depends on the number of threads.
 */

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

/* LANES is the number of floats in a SIMD vector. `matmul` computes its result in tiles of TILE_ROWS by 2 * LANES. */
#ifdef __AVX512F__
enum { LANES = 16, TILE_ROWS = 8 }; /* a tile takes half of the vector registers */
#else
enum { LANES = 8, TILE_ROWS = 4 };
#endif
/* Attention handles this many queries at a time, and pads the sequence length and head width to multiples of it. */
enum { BLOCK = 32 };

/* Vectors of LANES values. `Bits` holds the bit patterns of float32 values, and `Halves` those of bfloat16 values. */
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef struct { void *data; long is_bfloat16; } Array;

#define INLINE static inline __attribute__((always_inline))
#define AT(pointer) (*(Floats *)(pointer)) /* the vector of floats that starts at this address */

/* Arithmetic on vectors of LANES floats */

INLINE Floats broadcast(float x) { return x - (Floats){0}; }

INLINE Floats where(Ints is_true, Floats a, Floats b) { return (Floats)((is_true & (Ints)a) | (~is_true & (Ints)b)); }

INLINE Floats larger(Floats a, Floats b) { return where(a > b, a, b); }

/* `lane.numbers` is the vector 0, 1, ..., LANES - 1. */
static const union { int32_t each[16]; Ints numbers; } lane = {{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}};

INLINE float sum_of(Floats x) {
#pragma GCC unroll 4
    for (int step = LANES / 2; step; step /= 2) x += __builtin_shuffle(x, lane.numbers ^ step);
    return x[0];
}

INLINE float largest_of(Floats x) {
#pragma GCC unroll 4
    for (int step = LANES / 2; step; step /= 2) x = larger(x, __builtin_shuffle(x, lane.numbers ^ step));
    return x[0];
}

/* Computes e^x as 2^n e^r, where n is a whole number and e^r comes from a Taylor series. For x below -60 the result is
 * 0, since arithmetic on subnormal numbers is very slow. */
INLINE Floats exponential(Floats x) {
    x = where(x > 80, broadcast(80), x);
    /* The first constant is 1 / ln 2. Adding the second rounds the product to a whole number, held in the lowest
     * bits. */
    Floats shifted = x * 1.44269504f + 0x1.8p23f;
    Floats n = shifted - 0x1.8p23f;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* r = x - n ln 2, with ln 2 in two parts for precision */
    Floats series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return where(x < -60, broadcast(0), series * (Floats)(((Bits)shifted + 127) << 23));
}

/* Reading and writing one vector at index `at` of an array. `left` is the number of elements that remain in the row:
 * lanes beyond the row's end read as zero, and are not written. */

INLINE Floats load_whole(Array a, long at) {
    if (!a.is_bfloat16) return AT((float *)a.data + at);
    return (Floats)(__builtin_convertvector(*(Halves *)((uint16_t *)a.data + at), Bits) << 16);
}

INLINE void store_whole(Array a, long at, Floats x) {
    Bits rounded = (Bits)x + 0x7FFF + (((Bits)x >> 16) & 1); /* rounds to the nearest bfloat16, with ties to even */
    rounded = (Bits)where(x == x, (Floats)rounded, broadcast(NAN));
    if (a.is_bfloat16) *(Halves *)((uint16_t *)a.data + at) = __builtin_convertvector(rounded >> 16, Halves);
    else AT((float *)a.data + at) = x;
}

static __attribute__((noinline)) Floats load_part(Array a, long at, long left) {
    float part[LANES] = {0};
    long size = a.is_bfloat16 ? 2 : 4;
    if (left > 0) memcpy(part, (char *)a.data + at * size, left * size);
    return load_whole((Array){part, a.is_bfloat16}, 0);
}

static __attribute__((noinline)) void store_part(Array a, long at, long left, Floats x) {
    float part[LANES];
    long size = a.is_bfloat16 ? 2 : 4;
    store_whole((Array){part, a.is_bfloat16}, 0, x);
    memcpy((char *)a.data + at * size, part, left * size);
}

INLINE Floats load(Array a, long at, long left) { return left >= LANES ? load_whole(a, at) : load_part(a, at, left); }

INLINE void store(Array a, long at, long left, Floats x) {
    if (left >= LANES) store_whole(a, at, x);
    else store_part(a, at, left, x);
}

/* This thread's part of an array that has `size` floats for each thread. */
INLINE float *thread_scratch(Array scratch, long size) { return (float *)scratch.data + omp_get_thread_num() * size; }

/* The kernels */

/* Each row holds one token's `width` logits, of which those from `vocab_size` on are padding. Stores each row's loss
 * and, if `with_gradient` is set, overwrites the row's logits with their gradient. */
void cross_entropy(long threads, Array logits, Array targets, Array losses, Array scratch, long rows, long width,
                   long vocab_size, long with_gradient) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        float *x = thread_scratch(scratch, width + BLOCK);
        long target = ((int64_t *)targets.data)[row];
        Floats top = broadcast(-INFINITY);
        Floats sums = {0};
        for (long i = 0; i < width; i += LANES) {
            Ints is_in_vocabulary = lane.numbers < (int)(vocab_size - i);
            AT(x + i) = where(is_in_vocabulary, load(logits, row * width + i, width - i), broadcast(-INFINITY));
            top = larger(top, AT(x + i));
        }
        float largest = largest_of(top);
        float target_logit = x[target];
        for (long i = 0; i < width; i += LANES) {
            AT(x + i) = exponential(AT(x + i) - largest);
            sums += AT(x + i);
        }
        float total = sum_of(sums);
        float scale = 1 / total;
        ((float *)losses.data)[row] = largest - target_logit + logf(total);
        if (!with_gradient) continue;
        x[target] -= total; /* the gradient is the softmax, minus the target's one-hot vector */
        for (long i = 0; i < width; i += LANES) store(logits, row * width + i, width - i, AT(x + i) * scale);
    }
}

void rms_norm(long threads, Array x, Array weight, Array out, Array scales, long rows, long width, double eps) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        long at = row * width;
        Floats squares = {0};
        for (long i = 0; i < width; i += LANES) {
            Floats value = load(x, at + i, width - i);
            squares += value * value;
        }
        float scale = 1 / sqrtf(sum_of(squares) / width + (float)eps);
        ((float *)scales.data)[row] = scale; /* for the backward pass */
        for (long i = 0; i < width; i += LANES)
            store(out, at + i, width - i, load(x, at + i, width - i) * scale * load(weight, i, width - i));
    }
}

/* The rows are divided into `parts` groups. Each group adds its share of the weight's gradient to a separate row of
 * `weight_grads`, and the caller sums those rows. */
void rms_norm_backward(long threads, Array grad, Array x, Array weight, Array scales, Array x_grad, Array weight_grads,
                       long rows, long width, long parts) {
#pragma omp parallel for num_threads(threads)
    for (long part = 0; part < parts; part++)
        for (long row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            float scale = ((float *)scales.data)[row];
            long at = row * width;
            long own = part * width;
            Floats products = {0};
            for (long i = 0; i < width; i += LANES) {
                Floats product = load(grad, at + i, width - i) * load(x, at + i, width - i) * scale;
                store(weight_grads, own + i, width - i, load(weight_grads, own + i, width - i) + product);
                products += product * load(weight, i, width - i);
            }
            /* Scaling x does not change the output, so the gradient's component in the direction of x is subtracted. */
            float along_x = sum_of(products) * scale / width;
            for (long i = 0; i < width; i += LANES) {
                Floats weighted = load(grad, at + i, width - i) * load(weight, i, width - i);
                store(x_grad, at + i, width - i, (weighted - load(x, at + i, width - i) * along_x) * scale);
            }
        }
}

/* RoPE. A head has 2 * `half` channels, and channel i is paired with channel i + `half`. `cos` and `sin` each have
 * `angle_rows` rows, one for each position or for each token. The backward pass is the same as the forward pass, but
 * with the two halves of `sin` exchanged. */
void rotate(long threads, Array x, Array cos, Array sin, Array out, long tokens, long angle_rows, long heads, long half,
            long is_backward) {
#pragma omp parallel for num_threads(threads)
    for (long token = 0; token < tokens; token++)
        for (long side = 0; side < 2; side++)
            for (long i = 0; i < half; i += LANES) {
                long angle_at = token % angle_rows * 2 * half + i;
                long left = half - i;
                Floats cosine = load(cos, angle_at + side * half, left);
                Floats sine = load(sin, angle_at + (side ^ is_backward) * half, left);
                for (long head = 0; head < heads; head++) {
                    long at = (token * heads + head) * 2 * half + i;
                    Floats own = load(x, at + side * half, left);
                    Floats partner = load(x, at + (1 - side) * half, left);
                    store(out, at + side * half, left, own * cosine + partner * sine);
                }
            }
}

void swiglu(long threads, Array gate, Array up, Array out, long count) {
#pragma omp parallel for num_threads(threads)
    for (long i = 0; i < count; i += LANES) {
        Floats g = load(gate, i, count - i);
        store(out, i, count - i, g / (1 + exponential(-g)) * load(up, i, count - i));
    }
}

void swiglu_backward(long threads, Array grad, Array gate, Array up, Array gate_grad, Array up_grad, long count) {
#pragma omp parallel for num_threads(threads)
    for (long i = 0; i < count; i += LANES) {
        Floats g = load(gate, i, count - i);
        Floats sigmoid = 1 / (1 + exponential(-g));
        Floats common = load(grad, i, count - i) * sigmoid;
        store(gate_grad, i, count - i, common * load(up, i, count - i) * (1 + g * (1 - sigmoid)));
        store(up_grad, i, count - i, common * g);
    }
}

/* Causal attention. Each head's queries, keys and values are copied into scratch matrices that fit the CPU's cache. The
 * queries are handled in blocks of BLOCK. `seen` is the position just past the current block, and so is also the number
 * of keys that the block can attend to. Scores for later keys are never computed. */

typedef struct { long batch, length, heads, kv_heads, width, padded_length, padded_width; } Sizes;

/* Computes c = a b or, with `accumulate`, c += a b, where a is (rows, inner) and b is (inner, columns). Each `_stride`
 * is the distance in floats between two rows, except that `a_column_stride` is between two columns. */
static void matmul(float *c, long c_stride, const float *a, long a_stride, long a_column_stride, const float *b,
                   long b_stride, long rows, long inner, long columns, int accumulate) {
    for (long row = 0; row < rows; row += TILE_ROWS)
        for (long column = 0; column < columns; column += 2 * LANES) {
            float *tile = c + row * c_stride + column;
            Floats left[TILE_ROWS], right[TILE_ROWS];
#pragma GCC unroll 8
            for (int r = 0; r < TILE_ROWS; r++) {
                left[r] = accumulate ? AT(tile + r * c_stride) : broadcast(0);
                right[r] = accumulate ? AT(tile + r * c_stride + LANES) : broadcast(0);
            }
            for (long k = 0; k < inner; k++) {
                Floats b_left = AT(b + k * b_stride + column);
                Floats b_right = AT(b + k * b_stride + column + LANES);
#pragma GCC unroll 8
                for (int r = 0; r < TILE_ROWS; r++) {
                    float factor = a[(row + r) * a_stride + k * a_column_stride];
                    left[r] += factor * b_left;
                    right[r] += factor * b_right;
                }
            }
#pragma GCC unroll 8
            for (int r = 0; r < TILE_ROWS; r++) {
                AT(tile + r * c_stride) = left[r];
                AT(tile + r * c_stride + LANES) = right[r];
            }
        }
}

/* Copies one head of a (batch, length, heads, width) array into a matrix that is padded with zeros. */
static void read_head(float *matrix, Array a, Sizes s, long sequence, long head, long heads, float scale) {
    for (long t = 0; t < s.padded_length; t++)
        for (long i = 0; i < s.padded_width; i += LANES) {
            long at = ((sequence * s.length + t) * heads + head) * s.width + i;
            AT(matrix + t * s.padded_width + i) = load(a, at, t < s.length ? s.width - i : 0) * scale;
        }
}

static void write_head(Array a, const float *matrix, Sizes s, long sequence, long head, long heads, float scale) {
    for (long t = 0; t < s.length; t++)
        for (long i = 0; i < s.width; i += LANES) {
            long at = ((sequence * s.length + t) * heads + head) * s.width + i;
            store(a, at, s.width - i, AT(matrix + t * s.padded_width + i) * scale);
        }
}

/* Stores the dot products of the first `seen` rows of `rows` with the BLOCK rows of `block`, as a (seen, BLOCK) matrix.
 * Each query is then a column, so one vector operation works on LANES queries at a time. */
static void dot_products(float *products, const float *rows, const float *block, long seen, long D) {
    float transposed[D * BLOCK];
    for (long i = 0; i < D; i++)
#pragma GCC unroll 8
        for (long t = 0; t < BLOCK; t++) transposed[i * BLOCK + t] = block[t * D + i];
    matmul(products, BLOCK, rows, D, 1, transposed, BLOCK, seen, D, BLOCK, 0);
}

/* Turns the (seen, BLOCK) scores of one block of queries into probabilities, in place. */
static void causal_softmax(float *scores, long seen) {
    for (long column = 0; column < BLOCK; column += LANES) {
        float *x = scores + column;
        float *end = scores + seen * BLOCK;
        Floats top = broadcast(-INFINITY);
        Floats total = {0};
        for (int key = 0; key < BLOCK; key++) { /* only the last BLOCK keys can come after a query and need masking */
            float *last = x + (seen - BLOCK + key) * BLOCK;
            AT(last) = where(lane.numbers >= (int)(key - column), AT(last), broadcast(-INFINITY));
        }
        for (float *at = x; at < end; at += BLOCK) top = larger(top, AT(at));
        for (float *at = x; at < end; at += BLOCK) {
            AT(at) = exponential(AT(at) - top);
            total += AT(at);
        }
        Floats scale = 1 / total;
        for (float *at = x; at < end; at += BLOCK) AT(at) *= scale;
    }
}

void attention(long threads, Array q, Array k, Array v, Array out, Array scratch, long scratch_size, Sizes s) {
    long T = s.padded_length, D = s.padded_width;
    long group = s.heads / s.kv_heads; /* the query heads that share one head of keys and values */
#pragma omp parallel for num_threads(threads) collapse(2)
    for (long b = 0; b < s.batch; b++)
        for (long head = 0; head < s.heads; head++) {
            float *Q = thread_scratch(scratch, scratch_size);
            float *K = Q + T * D;
            float *V = K + T * D;
            float *P = V + T * D; /* one block's scores, and then their softmax */
            read_head(Q, q, s, b, head, s.heads, 1 / sqrtf(s.width));
            read_head(K, k, s, b, head / group, s.kv_heads, 1);
            read_head(V, v, s, b, head / group, s.kv_heads, 1);
            for (long seen = BLOCK; seen <= T; seen += BLOCK) {
                float *queries = Q + (seen - BLOCK) * D; /* the block's outputs will overwrite these queries */
                dot_products(P, K, queries, seen, D);
                causal_softmax(P, seen);
                matmul(queries, D, P, 1, BLOCK, V, D, BLOCK, seen, D, 0);
            }
            write_head(out, Q, s, b, head, s.heads, 1);
        }
}

/* Turns the gradient of a block's probabilities into the gradient of its scores, in place. */
static void softmax_backward(float *grad, const float *probs, long seen) {
    for (long column = 0; column < BLOCK; column += LANES) {
        Floats mean = {0};
        for (long i = column; i < seen * BLOCK; i += BLOCK) mean += AT(grad + i) * AT(probs + i);
        for (long i = column; i < seen * BLOCK; i += BLOCK) AT(grad + i) = AT(probs + i) * (AT(grad + i) - mean);
    }
}

/* Recomputes the attention probabilities P, which the forward pass does not store. dO, dK, dV and dS are the gradients
 * of the output, the keys, the values and the scores. `shared` is the index of a key/value head. */
void attention_backward(long threads, Array grad, Array q, Array k, Array v, Array q_grad, Array k_grad, Array v_grad,
                        Array scratch, long scratch_size, Sizes s) {
    long T = s.padded_length, D = s.padded_width;
    long group = s.heads / s.kv_heads; /* the query heads that share one head of keys and values */
    float scale = 1 / sqrtf(s.width);
#pragma omp parallel for num_threads(threads) collapse(2)
    for (long b = 0; b < s.batch; b++)
        for (long shared = 0; shared < s.kv_heads; shared++) {
            float *Q = thread_scratch(scratch, scratch_size);
            float *K = Q + T * D;
            float *V = K + T * D;
            float *dO = V + T * D;
            float *dK = dO + T * D;
            float *dV = dK + T * D;
            float *P = dV + T * D;
            float *dS = P + BLOCK * T;
            read_head(K, k, s, b, shared, s.kv_heads, 1);
            read_head(V, v, s, b, shared, s.kv_heads, 1);
            memset(dK, 0, 2 * T * D * sizeof(float)); /* also zeroes dV, which follows dK in memory */
            for (long head = shared * group; head < (shared + 1) * group; head++) {
                read_head(Q, q, s, b, head, s.heads, scale);
                read_head(dO, grad, s, b, head, s.heads, 1);
                for (long seen = BLOCK; seen <= T; seen += BLOCK) {
                    float *queries = Q + (seen - BLOCK) * D;
                    float *d_results = dO + (seen - BLOCK) * D;
                    dot_products(P, K, queries, seen, D);
                    causal_softmax(P, seen);
                    dot_products(dS, V, d_results, seen, D);
                    softmax_backward(dS, P, seen);
                    matmul(dV, D, P, BLOCK, 1, d_results, D, seen, BLOCK, D, 1);
                    matmul(dK, D, dS, BLOCK, 1, queries, D, seen, BLOCK, D, 1);
                    /* Overwrites the queries with their gradient. */
                    matmul(queries, D, dS, 1, BLOCK, K, D, BLOCK, seen, D, 0);
                }
                write_head(q_grad, Q, s, b, head, s.heads, scale);
            }
            write_head(k_grad, dK, s, b, shared, s.kv_heads, 1);
            write_head(v_grad, dV, s, b, shared, s.kv_heads, 1);
        }
}
