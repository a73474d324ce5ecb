"""Named bundles of settings: `python train.py --preset tinystories`. Later presets override earlier ones."""

from dataclasses import dataclass, field, fields

from config import GPTConfig, Settings, TrainingConfig, UserError
from gptkiln.common.flags import did_you_mean
from gptkiln.weights.families import GPT2, GPT2_SIZES


@dataclass
class Preset:
    about: str
    corpus: str  # prepare.py's arguments for the data that it was designed for; it also runs on other data
    settings: Settings
    base: Settings = field(default_factory=dict)  # weaker than any preset's `settings`, whatever their order


def shape(n_layer: int, n_head: int, n_embed: int, **more: object) -> Settings:
    return {"n_layer": n_layer, "n_head": n_head, "n_embed": n_embed, **more}


# The AdamW recipe of nanoGPT and its kin. It is written in full, so that edits to config.py do not change it.
ADAMW = dict(
    optimizer="adamw", learning_rate=6e-4, min_lr=6e-5, beta1=0.9, beta2=0.95, adam_eps=1e-8, weight_decay=0.1,
    grad_clip=1.0, schedule="cosine", init="gpt2", qk_norm=False, bias=False, dropout=0.0, bf16_stream=False,
    attention_dropout=None, token_noise=0.0, embed_weight_decay=0.0,
)  # fmt: skip
LLAMA = dict(norm="rmsnorm", norm_eps=1e-6, positions="rope", mlp="swiglu", mlp_ratio=4.0, tie_embeddings=False)
SMOL = dict(norm="rmsnorm", positions="learned", mlp="swiglu", tie_embeddings=True, block_size=512)
WEB_TEXT = ADAMW | dict(vocab_size=50304, block_size=1024, batch_size=12, target_batch=480, eval_interval=1000)
OPENWEBTEXT = "openwebtext --tokenizer gpt2"

LLAMA_SIZES = {
    "90m": (2, 12, 768), "134m": (6, 12, 768), "0.23b": (16, 12, 768), "0.25b": (8, 16, 1024),
    "0.5b": (15, 20, 1280), "0.75b": (13, 26, 1664), "0.9b": (18, 25, 1600),
}  # fmt: skip


def sized(family: Settings, n_layer: int, n_head: int, n_embed: int) -> Preset:
    about = f"{n_layer} layers, {n_head} heads, width {n_embed}, with AdamW"
    return Preset(about, OPENWEBTEXT, family | shape(n_layer, n_head, n_embed), base=WEB_TEXT)


# fmt: off
PRESETS = {
    "none": Preset("config.py's gpu values, even with no GPU", "stdlib", {}),
    "cpu": Preset(
        "config.py's cpu values; applied when there is no GPU and no preset", "stdlib",
        {x.name: x.metadata["cpu"] for x in (*fields(GPTConfig), *fields(TrainingConfig)) if "cpu" in x.metadata},
    ),
    "shakespeare-cpu": Preset(
        "nanoGPT's CPU loss of 1.88, in seconds", "shakespeare --tokenizer char",
        shape(2, 2, 64, block_size=64, batch_size=32, max_iters=150, warmup_iters=0, schedule="wsd",
              decay_fraction=0.7, rate_scale=3.0, beta1=0.6, muon_momentum=0.85, eval_iters=4),
    ),
    "shakespeare": Preset(
        "for a GPU: aims at nanoGPT's loss of 1.4697", "shakespeare --tokenizer char",
        shape(6, 6, 384, block_size=256, batch_size=64, max_iters=800, dropout=0.2, eval_interval=100),
    ),
    "tinystories": Preset(
        "smolGPT's model and recipe", "tinystories --vocab_size 4096",
        shape(8, 8, 512, **SMOL, mlp_ratio=8 / 3, vocab_size=4096, dropout=0.2, max_iters=30_000, warmup_iters=1000,
              batch_size=64, gradient_accumulation_steps=4, eval_interval=100, eval_iters=200, eval_train=True),
        ADAMW,
    ),
    "blockwise": Preset(
        "Blockwise LR's recipe; stack a size on it", OPENWEBTEXT,
        dict(learning_rate=6e-4, min_lr=3e-5, max_iters=50_000, warmup_iters=1000, batch_size=15,
             gradient_accumulation_steps=10, save_interval=2000, eval_train=True,
             embed_alpha=10.0, pe_alpha=10.0, qk_alpha=8.0, mlp_alpha=6.0, vo_alpha=4.0, ln_alpha=1.0),
        WEB_TEXT | GPT2 | shape(*GPT2_SIZES["gpt2"]),
    ),
    "minipile": Preset(
        "stacked on blockwise: its settings for MiniPile", "minipile --tokenizer gpt2",
        dict(block_size=512, max_iters=30_000, warmup_iters=600),
    ),
    "python-90m": Preset(
        "GradCraft's model and recipe", "codeparrot --vocab_size 8192 --max_tokens 2e9",
        shape(11, 12, 768, **SMOL, mlp_ratio=3.0, vocab_size=8192, adam_eps=1e-5, max_iters=6300, warmup_iters=315,
              batch_size=16, target_batch=512, log_interval=10, save_interval=500),
        ADAMW,
    ),
    "codeparrot": Preset(
        "the model and recipe of Tricycle's SmolGPT", "codeparrot --tokenizer cl100k_base --max_tokens 2e9",
        GPT2 | shape(6, 6, 384, block_size=256, tie_embeddings=False, vocab_size=100_288, dropout=0.2,
                     schedule="linear", warmup_iters=100, batch_size=20, gradient_accumulation_steps=4,
                     eval_interval=250, eval_iters=128),
        ADAMW | dict(learning_rate=1e-3, min_lr=1e-4, beta2=0.99),
    ),
    **{name: sized(GPT2, *size) for name, size in GPT2_SIZES.items()},
    **{f"llama-{name}": sized(LLAMA, *size) for name, size in LLAMA_SIZES.items()},
}
# fmt: on

# Defaults that apply automatically with --optimizer lion, --init_from and --lora_rank. They override a preset's base.
LION = dict(learning_rate=2e-4, beta1=0.95, beta2=0.98, weight_decay=1.0)
FINE_TUNING = dict(optimizer="adamw", learning_rate=1e-4, beta2=0.95, weight_decay=0.01, batch_size=8, eval_interval=50)
FINE_TUNING_WITH_MUON = dict(optimizer="muon", learning_rate=1e-3, eval_interval=50)
LORA = FINE_TUNING | dict(learning_rate=5e-4, weight_decay=0.0)
DPO = dict(learning_rate=5e-6, dropout=0.0)
DPO_WITH_LORA = DPO | dict(learning_rate=1e-4)
# For --reward. A model that Muon trained is a small one of our own, so a step can afford more prompts.
REWARD = dict(learning_rate=1e-5, weight_decay=0.0, schedule="wsd")
REWARD_WITH_LORA = REWARD | dict(learning_rate=2e-4)
REWARD_WITH_MUON = REWARD | dict(learning_rate=1e-4, batch_size=64)

HELP = "presets:\n" + "\n".join(
    f"  {name:16} {p.about}\n{'':19}data: prepare.py {p.corpus}" for name, p in PRESETS.items()
)


def find(name: str) -> Preset:
    if preset := PRESETS.get(name.lower()) or PRESETS.get(f"llama-{name.lower()}"):
        return preset
    raise UserError(f"there is no preset {name!r}{did_you_mean(name, PRESETS) or '; --help lists them'}")
