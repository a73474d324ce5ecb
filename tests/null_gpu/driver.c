/* The null GPU: a CUDA runtime and driver whose kernels do nothing.

   Preloaded under a CUDA build of torch, it lets all of torch's host code run with no hardware: device checks,
   autocast, the choice of kernels, the allocator, streams, graph capture and Triton's compiler. Device memory is only
   address space, and whatever is read back from it is zero.

   This file has the entry points whose answers matter. build.sh adds all the others, which just succeed. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Defines an entry point. The assembler name lets it leave out the trailing arguments that it does not read. */
#define ENTRY(name, arguments) int null_##name arguments __asm__(#name); int null_##name arguments
#define SUCCESS 0

/* counters.py reads these. */
long null_launches, null_replays, null_syncs;

/* ---- The card, which two environment variables describe ---- */

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
static long capability(void) { return setting("NULL_SM", 86); }
static size_t total_memory(void) { return (size_t)setting("NULL_MIB", 81920) << 20; }

static int attribute(int which) {
  long sm = capability();
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return sm / 10;
    case cudaDevAttrComputeCapabilityMinor: return sm % 10;
    case cudaDevAttrMultiProcessorCount: return sm == 90 ? 132 : 40;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return sm == 75 ? 1024 : sm == 86 ? 1536 : 2048;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return sm < 80 ? 65536 : sm == 80 ? 166912 : sm == 90 ? 232448 : 101376;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1500000;
    case cudaDevAttrGlobalMemoryBusWidth: return 256;
    default: return 0;
  }
}

ENTRY(cudaGetDeviceProperties, (struct cudaDeviceProp *card)) {
  memset(card, 0, sizeof *card);
  sprintf(card->name, "Null GPU sm_%ld", capability());
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->totalGlobalMem = total_memory();
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = 16;
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = 4 << 20;
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return SUCCESS;
}

/* Most entry points give their answer through a pointer. */
static int answer(int *to, int value) {
  *to = value;
  return SUCCESS;
}

ENTRY(cudaDeviceGetAttribute, (int *value, int which)) { return answer(value, attribute(which)); }
ENTRY(cuDeviceGetAttribute, (int *value, int which)) { return answer(value, attribute(which)); }
ENTRY(cudaGetDeviceCount, (int *count)) { return answer(count, 1); }
ENTRY(cuDeviceGetCount, (int *count)) { return answer(count, 1); }
ENTRY(cudaGetDevice, (int *device)) { return answer(device, 0); }
ENTRY(cuDeviceGet, (int *device)) { return answer(device, 0); }
ENTRY(cuCtxGetDevice, (int *device)) { return answer(device, 0); }
ENTRY(cudaDriverGetVersion, (int *version)) { return answer(version, 13000); }
ENTRY(cudaRuntimeGetVersion, (int *version)) { return answer(version, 13000); }
ENTRY(cuDriverGetVersion, (int *version)) { return answer(version, 13000); }
ENTRY(cuDevicePrimaryCtxGetState, (int device, int *flags, int *active)) { return answer(flags, 0) | answer(active, 1); }

ENTRY(cuCtxGetCurrent, (void **context)) {
  *context = (void *)16;
  return SUCCESS;
}

/* ---- Errors ---- */

static __thread int last_error;

ENTRY(cudaPeekAtLastError, ()) { return last_error; }

ENTRY(cudaGetLastError, ()) {
  int error = last_error;
  last_error = SUCCESS;
  return error;
}

ENTRY(cuGetErrorString, (int error, const char **text)) {
  *text = "null GPU";
  return SUCCESS;
}

/* ---- Memory ---- */

#define MAX_BLOCKS 65536
static struct { void *address; size_t size; } blocks[MAX_BLOCKS];
static size_t used_memory;

ENTRY(cudaMalloc, (void **address, size_t size)) {
  if (used_memory + size > total_memory()) return last_error = cudaErrorMemoryAllocation;
  int slot = 0;
  while (blocks[slot].address) slot++;
  /* Nothing may read or write it, so host code that touches device memory crashes, as it would on a real card. */
  *address = mmap(0, size + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  blocks[slot].address = *address;
  blocks[slot].size = size;
  used_memory += size;
  return SUCCESS;
}

ENTRY(cudaFree, (void *address)) {
  for (int slot = 0; address && slot < MAX_BLOCKS; slot++) {
    if (blocks[slot].address != address) continue;
    munmap(address, blocks[slot].size + 1);
    used_memory -= blocks[slot].size;
    blocks[slot].address = 0;
    break;
  }
  return SUCCESS;
}

ENTRY(cudaMemGetInfo, (size_t *free, size_t *total)) {
  *total = total_memory();
  *free = *total - used_memory;
  return SUCCESS;
}

ENTRY(cudaHostAlloc, (void **address, size_t size)) { return posix_memalign(address, 4096, size + 1); }

ENTRY(cudaPointerGetAttributes, (struct cudaPointerAttributes *attributes)) {
  memset(attributes, 0, sizeof *attributes);
  return SUCCESS;
}

ENTRY(cuPointerGetAttribute, (void **value, int which, void *address)) {
  *value = address;
  return SUCCESS;
}

/* ---- Streams, events, modules and libraries: each is only a number that is new ---- */

static int new_handle(void **handle) {
  static long newest = 0x1000;
  *handle = (void *)__sync_add_and_fetch(&newest, 16);
  return SUCCESS;
}

ENTRY(cudaStreamCreateWithPriority, (void **stream)) { return new_handle(stream); }
ENTRY(cudaStreamCreateWithFlags, (void **stream)) { return new_handle(stream); }
ENTRY(cudaEventCreateWithFlags, (void **event)) { return new_handle(event); }
ENTRY(cuModuleLoad, (void **module)) { return new_handle(module); }
ENTRY(cuModuleLoadData, (void **module)) { return new_handle(module); }
ENTRY(cuModuleGetFunction, (void **kernel)) { return new_handle(kernel); }
ENTRY(__cudaGetKernel, (void **kernel)) { return new_handle(kernel); }
ENTRY(cublasCreate_v2, (void **library)) { return new_handle(library); }
ENTRY(cublasLtCreate, (void **library)) { return new_handle(library); }
ENTRY(cudaDeviceGetStreamPriorityRange, (int *low, int *high)) { return answer(low, 0) | answer(high, -3); }
ENTRY(cudaStreamGetPriority, (void *stream, int *priority)) { return answer(priority, 0); }

ENTRY(cudaEventElapsedTime, (float *milliseconds)) {
  *milliseconds = 50;
  return SUCCESS;
}

/* ---- Graph capture, and the waits that break it ---- */

static void *capturing_stream;
static long capture_id;
static int capture_is_broken;
static __thread int capture_mode;

ENTRY(cudaStreamBeginCapture, (void *stream)) {
  capturing_stream = stream;
  capture_id++;
  capture_is_broken = 0;
  return SUCCESS;
}

ENTRY(cudaStreamEndCapture, (void *stream, void **graph)) {
  capturing_stream = 0;
  *graph = (void *)(capture_id * 16);
  return capture_is_broken ? cudaErrorStreamCaptureInvalidated : SUCCESS;
}

ENTRY(cudaStreamIsCapturing, (void *stream, int *status)) {
  return answer(status, capturing_stream && stream == capturing_stream);
}

ENTRY(cudaStreamGetCaptureInfo, (void *stream, int *status, long *id, void **graph)) {
  if (id) *id = capture_id;
  if (graph) *graph = (void *)(capture_id * 16);
  return null_cudaStreamIsCapturing(stream, status);
}

ENTRY(cudaThreadExchangeStreamCaptureMode, (int *mode)) {
  int was = capture_mode;
  capture_mode = *mode;
  return answer(mode, was);
}

ENTRY(cudaGraphGetNodes, (void *graph, void *nodes, size_t *count)) {
  *count = 1;
  return SUCCESS;
}

ENTRY(cudaGraphInstantiate, (void **executable)) { return new_handle(executable); }
ENTRY(cudaGraphInstantiateWithFlags, (void **executable)) { return new_handle(executable); }

ENTRY(cudaGraphLaunch, ()) {
  null_replays++;
  return SUCCESS;
}

/* During a capture, only a thread in relaxed mode may wait, and only for another stream. */
static int wait_for(void *stream) {
  null_syncs++;
  if (!capturing_stream || (stream != capturing_stream && capture_mode == cudaStreamCaptureModeRelaxed)) return SUCCESS;
  capture_is_broken = 1;
  return last_error = cudaErrorStreamCaptureUnsupported;
}

ENTRY(cudaStreamSynchronize, (void *stream)) { return wait_for(stream); }
ENTRY(cudaDeviceSynchronize, ()) { return wait_for(capturing_stream); }
ENTRY(cudaEventSynchronize, ()) { return wait_for(0); }

/* ---- Copies and kernels ---- */

static int launch(void) {
  null_launches++;
  return SUCCESS;
}

ENTRY(cudaMemcpyAsync, (void *to, void *from, size_t size, int direction)) {
  if (direction == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return launch();
}

ENTRY(cudaMemcpy, (void *to, void *from, size_t size, int direction)) {
  null_cudaMemcpyAsync(to, from, size, direction);
  return wait_for(0);
}

ENTRY(__cudaLaunchKernel, ()) { return launch(); }
ENTRY(__cudaPushCallConfiguration, ()) { return SUCCESS; }
ENTRY(__cudaPopCallConfiguration, ()) { return SUCCESS; }
ENTRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int *count)) { return answer(count, 2); }
ENTRY(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *count)) { return answer(count, 2); }

ENTRY(cudaFuncGetAttributes, (struct cudaFuncAttributes *kernel)) {
  memset(kernel, 0, sizeof *kernel);
  kernel->maxThreadsPerBlock = 1024;
  kernel->numRegs = 32;
  kernel->binaryVersion = kernel->ptxVersion = capability();
  return SUCCESS;
}

ENTRY(cuFuncGetAttribute, (int *value, int which)) {
  enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
  return answer(value, which == MAX_THREADS_PER_BLOCK ? 1024 : which == NUM_REGS ? 32 : 0);
}

ENTRY(cublasLtMatmulAlgoGetHeuristic, (void *library, void *operation, void *a, void *b, void *c, void *d,
                                       void *preference, int wanted, void *results, int *found)) {
  return answer(found, 1);
}

/* ---- Libraries that look entry points up by name find them in this one ---- */

static int look_up(const char *name, void **function, int *is_missing) {
  *function = dlsym(RTLD_DEFAULT, name);
  return is_missing ? answer(is_missing, !*function) : SUCCESS;
}

ENTRY(cudaGetDriverEntryPoint, (char *name, void **function, long flags, int *is_missing)) {
  return look_up(name, function, is_missing);
}

ENTRY(cudaGetDriverEntryPointByVersion, (char *name, void **function, int version, long flags, int *is_missing)) {
  return look_up(name, function, is_missing);
}

ENTRY(cuGetProcAddress_v2, (char *name, void **function, int version, long flags, int *is_missing)) {
  return look_up(name, function, is_missing);
}
