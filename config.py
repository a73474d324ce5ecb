"""Every setting of a model and a training run. Edit a default here, or pass it as a flag: `train.py --n_layer 12`.

A plain value is used as it stands. `auto(...)` or None marks one that the planner may replace, to suit the data, the
machine or fine-tuning; `train.py --dry_run` lists each such choice with its reason. A preset, a saved run or a flag
outranks anything here.

To add a setting, add a field with a type and a comment. It then has a flag and help text, and is saved with the run.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

Settings = dict[str, Any]  # field name -> value, for either dataclass
Precision = Literal["auto", "bfloat16", "float16", "float32"]
LR_GROUPS = ("embed", "pe", "ln", "qk", "vo", "mlp")  # parameter groups that can each have their own learning rate


class UserError(ValueError):
    """Something the user can fix. The text names the cause and the fix, and a command prints it with no traceback."""

    def __init__(self, text: str, status: int = 1) -> None:
        super().__init__(text)
        self.status = status  # the command's exit status


def auto(gpu: Any, cpu: Any = ...) -> Any:
    """Marks a default that the planner may replace. With `cpu`, it starts from that on a CPU or a Mac."""
    return field(default=gpu, metadata={"auto": True} | ({} if cpu is ... else {"cpu": cpu}))


def best_device() -> str:
    import torch  # here, so that --help does not wait for it

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


@dataclass(kw_only=True)
class GPTConfig:
    # The model's size
    n_layer: int = auto(gpu=8, cpu=4)  # transformer blocks
    n_head: int = auto(gpu=8, cpu=4)  # attention heads
    n_embed: int = auto(gpu=512, cpu=128)  # width of the residual stream
    block_size: int = auto(gpu=512, cpu=128)  # context length, in tokens
    dropout: float = auto(0.0)  # on the embedding and on each block's outputs

    # The rest of its shape
    vocab_size: int = auto(4096)  # train.py takes it from the data, rounded up to a multiple of 64
    n_kv_head: int | None = None  # key/value heads, for grouped-query attention; default: n_head
    head_size: int | None = None  # width of one head; default: n_embed / n_head
    mlp_ratio: float | None = None  # MLP width / n_embed; default: 4, or 8/3 rounded up to 32 units if gated
    mlp_size: int | None = None  # the MLP's exact width, in place of mlp_ratio

    # Architecture. The defaults make a stock Qwen3, which transformers and llama.cpp run as it is.
    norm: Literal["rmsnorm", "layernorm"] = "rmsnorm"  # before attention, the MLP and the head
    norm_eps: float = 1e-5  # added to the variance in every norm
    positions: Literal["rope", "learned"] = "rope"  # rotary embeddings (RoPE), or GPT-2's learned embeddings
    rope_base: float = 10_000.0  # RoPE's longest wavelength is about 2 pi times this
    mlp: Literal["swiglu", "gelu", "gelu_tanh", "relu2"] = "swiglu"  # the MLP's activation; swiglu is gated
    qk_norm: bool = True  # RMSNorm on each head's queries and keys
    bias: bool = False  # biases in the blocks' linear layers and in LayerNorm
    qkv_bias: bool = False  # biases on the queries, keys and values alone, as in Qwen2
    sliding_window: int | None = None  # each token attends to only this many recent tokens, as in Mistral 7B
    rope_scaling: tuple[float, float, float, int] | None = None  # Llama 3.1's factor, low, high, original context
    layers_without_rope: tuple[int, ...] = ()  # layers with no RoPE, counted from 0, as in SmolLM3
    tie_embeddings: bool = auto(False)  # share the embedding's weights with the head
    attention_dropout: float | None = None  # on the attention weights; default: the same as dropout
    token_noise: float = auto(0.0)  # in training, swap this share of the input tokens for random ones from the batch
    bf16_stream: bool = True  # under bfloat16 autocast, keep the residual stream in bfloat16: faster, less exact
    init: Literal["zero", "gpt2"] = "zero"  # zero: zero-initialise output projections and head; gpt2: std 0.02

    # The parts that --preset speedrun adds. They cost almost no FLOPs, but llama.cpp cannot run a model that has one.
    copy_attention: bool = auto(False)  # a last attention, which predicts what followed similar places in the context
    ngram_embeddings: bool = auto(False)  # add embeddings of the bigram and the trigram that end at each token
    ngram_buckets: int = auto(16384)  # the rows that they are hashed into; default: 128 x vocab_size, up to 262,144

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def head_width(self) -> int:
        return self.head_size or self.n_embed // self.n_head

    @property
    def copy_heads(self) -> int:
        """Copy attention does best with wide heads, and a GPU's kernels with a multiple of 8 channels, up to 128."""
        multiple = math.gcd(self.n_embed, 8)
        widest = max(width for width in range(multiple, 129, multiple) if self.n_embed % width == 0)
        return self.n_embed // widest

    @property
    def attention_drop_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def gated(self) -> bool:
        return self.mlp.endswith("glu")

    @property
    def mlp_width(self) -> int:
        if self.mlp_size:
            return self.mlp_size
        if self.mlp_ratio:
            return max(1, int(self.mlp_ratio * self.n_embed))
        return 32 * math.ceil(8 * self.n_embed / 3 / 32) if self.gated else 4 * self.n_embed


@dataclass(kw_only=True)
class TrainingConfig:
    # What to train on, and for how long
    data: str | None = None  # a prepared folder, a name under data/, or a .bin file; default: the last prepared
    out_dir: str = "out"  # the folder for the run's checkpoints and logs
    init_from: str | None = None  # fine-tune this model: a run, a checkpoint, a Hugging Face folder or hub id
    lora_rank: int | None = None  # LoRA: freeze that model, and train an update of this rank on each block matrix
    train_minutes: float | None = None  # a budget of time; also chooses the size, batch and schedule, if they are unset
    max_iters: int | None = None  # optimizer steps; default: 20 tokens per parameter, or fewer if the data is small
    epochs: float | None = None  # passes over the training data, in place of max_iters
    batch_size: int = auto(gpu=32, cpu=16)  # sequences per micro-batch on each GPU; --batch_size auto finds the most
    gradient_accumulation_steps: int = auto(1)  # micro-batches per update on each GPU
    learning_rate: float = auto(2e-3)  # the peak learning rate; with muon, a base that the gains below multiply

    # Data and fine-tuning
    mix: list[str] | None = None  # DATA=WEIGHT: train on several datasets in these proportions; repeat the flag
    tokenizer: str | None = None  # for other trainers' .bin files: gpt2, cl100k_base, a model's name, or none
    token_dtype: Literal["uint16", "uint32"] | None = None  # the type of the ids in a .bin file with no header
    memorize: bool = False  # train on every conversation until it is recalled, and anchor the rest of the model
    anchor: float = auto(0.0)  # the weight of a penalty on changing a chat model's other answers; 2 with memorize
    dpo_beta: float = 0.1  # for preference pairs: a higher value keeps the model nearer to where it began
    watch: list[str] | None = None  # also log the validation loss on this data, without training on it; repeatable
    lora_alpha: float | None = None  # LoRA's update is scaled by lora_alpha / lora_rank; default: twice the rank
    head_start: bool = auto(False)  # initialise a new model to predict the text's bigrams, and to copy from its context
    allow_lookahead: bool = False  # train even if an edit of model.py lets a position see the tokens after it

    # Learning from a reward or a teacher
    reward: list[str] | None = None  # train by GRPO on exact, contains, math or FILE.py:NAME, each with any =WEIGHT
    samples_per_prompt: int = 8  # replies drawn for each prompt. With a reward, a batch is counted in prompts.
    reply_tokens: int | None = None  # the most in a reply; default: 256 to 512, or fewer for exact on short answers
    reply_temperature: float = 1.0  # at which the replies are drawn
    teacher: str | None = None  # learn this model's probabilities, not the text's own tokens; it needs their tokenizer

    # Length and batch
    iters_cap: int | None = auto(gpu=None, cpu=400)  # an upper limit on the default value of max_iters
    train_tokens: int | None = None  # a budget of tokens, in place of max_iters
    train_flops: float | None = None  # a budget of FLOPs, in place of max_iters
    target_batch: int | None = None  # the global batch, in sequences; sets gradient_accumulation_steps to match
    fit_batch: bool = auto(False)  # use the largest micro-batch that fits in memory, and keep the global batch

    # Optimizer
    optimizer: Literal["muon", "adamw", "lion"] = auto("muon")  # muon: for the blocks' matrices; AdamW for the rest
    weight_decay: float = auto(0.1)  # on every matrix; muon applies weight_decay / 5, and only inside the blocks
    embed_weight_decay: float = auto(0.0)  # with muon: the weight decay of the embedding and the head
    beta1: float = auto(0.9)  # AdamW and Lion: decay rate of the gradient's running mean
    beta2: float = auto(0.99)  # decay rate of AdamW's mean squared gradient, or of Lion's momentum
    adam_eps: float = 1e-8  # added to AdamW's denominator
    grad_clip: float = 1.0  # the largest gradient norm; 0 turns clipping off
    max_skipped: int = 20  # give up after this many consecutive steps with an inf or NaN gradient

    # The Muon recipe. A gain is a learning-rate multiplier: a parameter's rate is learning_rate x rate_scale x gain.
    rate_scale: float | None = None  # default: higher for a larger batch or a narrower model, lower for a longer run
    matrix_gain: float = auto(20.0)  # for the weight matrices of the blocks, at any width
    table_gain: float = 50.0  # for the token and position embeddings, when they are initialised with std 1
    head_gain: float = auto(3.0)  # for the head, and embeddings that start at std 0.02; times sqrt(128 / n_embed)
    vector_gain: float = 3.0  # for the weights of norms, and for biases
    muon_momentum: float = auto(0.9)  # Nesterov momentum, before the update is orthogonalised

    # Schedule
    schedule: Literal["cosine", "linear", "constant", "wsd"] = auto("cosine")  # wsd holds the peak, then decays
    decay_lr: bool = True  # False: use the peak learning rate throughout, with no warm-up
    warmup_iters: int | None = None  # steps of linear warm-up; default: 2% of max_iters
    lr_decay_iters: int | None = None  # the step at which the learning rate reaches min_lr; default: max_iters
    min_lr: float | None = None  # what learning_rate decays to; default: learning_rate / 20
    decay_fraction: float = auto(0.5)  # for wsd: the fraction of the steps after warm-up that are spent decaying

    # Blockwise learning rates (arXiv 2502.19002). With muon, the gains above multiply these too.
    max_embed_lr: float | None = None  # replaces learning_rate for the embedding and head
    max_pe_lr: float | None = None  # replaces learning_rate for learned position embeddings
    max_ln_lr: float | None = None  # replaces learning_rate for the norms
    max_qk_lr: float | None = None  # replaces learning_rate for the query and key projections
    max_vo_lr: float | None = None  # replaces learning_rate for the value and output projections
    max_mlp_lr: float | None = None  # replaces learning_rate for the MLP
    embed_alpha: float = 1.0  # multiplies the embedding's and head's learning rate and warm-up; the paper uses 10
    pe_alpha: float = 1.0  # the same for learned position embeddings; the paper uses 10
    ln_alpha: float = 1.0  # the same for the norms; the paper uses 1
    qk_alpha: float = 1.0  # the same for the query and key projections; the paper uses 8
    vo_alpha: float = 1.0  # the same for the value and output projections; the paper uses 4
    mlp_alpha: float = 1.0  # the same for the MLP; the paper uses 6

    # Evaluation and logs
    eval_interval: int = auto(250)  # steps between evaluations; a short run gets fewer, so that it has 4 of them
    eval_iters: int = 20  # micro-batches in an evaluation
    eval_sequences: int | None = None  # sequences in an evaluation; default: eval_iters x batch_size
    eval_train: bool = False  # also report the loss on that many training sequences, without dropout
    questions: str | None = None  # also answer these at each evaluation, as eval.py does, and log how many are right
    metric: list[str] | None = None  # also score those answers by math or FILE.py:NAME, as val_NAME; repeatable
    sample_tokens: int | None = None  # write this many at each evaluation; default: 40, once a minute and at the end
    log_interval: int = 10  # steps between log lines
    log_sharpness: bool = False  # at each evaluation, log each group's diagonal Fisher estimate
    wandb_log: bool = False  # log to Weights & Biases
    wandb_project: str = "gptkiln"  # the Weights & Biases project
    wandb_run_name: str | None = None  # this run's name in Weights & Biases
    mlflow_tracking_uri: str | None = None  # log to MLflow at this URI
    mlflow_experiment: str = "gptkiln"  # the MLflow experiment

    # Saving
    save_interval: int = 1000  # steps between saves of latest.pt
    save_minutes: float = 5.0  # also save when this long has passed; 0 turns that off
    keep_checkpoints: int = 0  # also keep this many of the latest saves, as numbered files in checkpoints/
    max_minutes: float | None = None  # stop and save within this many minutes, even if the run is unfinished

    # Machine
    seed: int = 1337  # seeds the initial weights, the order of the data and the dropout
    device: str = field(default_factory=best_device)  # cuda, cuda:1, mps or cpu; default: the best one here
    dtype: Precision = "auto"  # for mixed precision; trained weights stay float32. auto: the fastest on this device
    compile: bool | None = None  # use torch.compile; default: only if the run is long enough to repay the wait
    cuda_graphs: bool | None = None  # replay steps as CUDA graphs; default: on one GPU, if the scripts are unedited
    gpu_kernels: bool = True  # on CUDA, use our Triton kernels for the loss, RoPE and SwiGLU, once they pass a check
    cpu_kernels: bool | None = None  # the same on a CPU, in C, for attention too; default: unless the run is tiny
    recompute: bool = auto(False)  # activation checkpointing: far less memory, a third more arithmetic
    loss_chunk: int | None = None  # compute the loss this many tokens at a time, to save memory; 0: all at once

    # For code that runs after the planner has worked out these two
    @property
    def steps(self) -> int:
        assert self.max_iters is not None
        return self.max_iters

    @property
    def global_batch(self) -> int:
        assert self.target_batch is not None
        return self.target_batch


# Some flags bring other defaults, which replace the auto(...) values above. Those of DPO, GRPO and --memorize are with
# their classes, in gptkiln/training/objectives/.

# With --init_from
FINE_TUNING = dict(optimizer="adamw", learning_rate=1e-4, beta2=0.95, weight_decay=0.01, batch_size=8, eval_interval=50)
# With --init_from, for a model that Muon trained. Its weights are large, and AdamW's small rate would hardly move them.
FINE_TUNING_WITH_MUON = dict(optimizer="muon", learning_rate=1e-3, eval_interval=50)
# With --init_from and --lora_rank
LORA = FINE_TUNING | dict(learning_rate=5e-4, weight_decay=0.0)
# With --optimizer lion
LION = dict(learning_rate=2e-4, beta1=0.95, beta2=0.98, weight_decay=1.0)
