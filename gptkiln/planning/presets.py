"""Named bundles of settings: `python train.py --preset tinystories`. Later presets override earlier ones."""

from dataclasses import dataclass, field, fields

from config import GPTConfig, Settings, TrainingConfig, UserError
from gptkiln.common.flags import did_you_mean
from gptkiln.weights.families import GPT2, GPT2_SIZES


@dataclass
class Preset:
    """A named group of settings. It may set the model's size, the training recipe (optimizer, schedule), or both."""

    about: str  # the description in --help
    corpus: str  # prepare.py's arguments for the data that the preset was designed for; other data works too
    settings: Settings
    base: Settings = field(default_factory=dict)  # defaults that any preset's `settings` override, in any order
    # True if the preset sets no model size. Without a GPU, the run then still gets config.py's small CPU model.
    is_recipe: bool = False
    size_alone: "Preset | None" = None  # the size-only version, used when this preset is combined with a recipe


def size(n_layer: int, n_head: int, n_embed: int, **more: object) -> Settings:
    return {"n_layer": n_layer, "n_head": n_head, "n_embed": n_embed, **more}


# The AdamW recipe of nanoGPT and similar trainers. It is written in full, so that edits to config.py do not change it.
ADAMW = dict(
    optimizer="adamw", learning_rate=6e-4, min_lr=6e-5, beta1=0.9, beta2=0.95, adam_eps=1e-8, weight_decay=0.1,
    grad_clip=1.0, schedule="cosine", init="gpt2", qk_norm=False, bias=False, dropout=0.0, bf16_stream=False,
    attention_dropout=None, token_noise=0.0, embed_weight_decay=0.0,
)  # fmt: skip
LLAMA = dict(norm="rmsnorm", norm_eps=1e-6, positions="rope", mlp="swiglu", mlp_ratio=4.0, tie_embeddings=False)
SMOL = dict(norm="rmsnorm", positions="learned", mlp="swiglu", tie_embeddings=True, block_size=512)  # smolGPT's layers
WEB_BATCH = dict(vocab_size=50304, block_size=1024, batch_size=12, target_batch=480, eval_interval=1000)
WEB_TEXT = ADAMW | WEB_BATCH
OPENWEBTEXT = "openwebtext --tokenizer gpt2"

LLAMA_SIZES = {  # each value is (n_layer, n_head, n_embed)
    "90m": (2, 12, 768), "134m": (6, 12, 768), "0.23b": (16, 12, 768), "0.25b": (8, 16, 1024),
    "0.5b": (15, 20, 1280), "0.75b": (13, 26, 1664), "0.9b": (18, 25, 1600),
}  # fmt: skip


def sized(family: Settings, n_layer: int, n_head: int, n_embed: int) -> Preset:
    """Returns the preset for one size of a model family. `family` holds the architecture settings of GPT-2 or Llama."""
    about = f"{n_layer} layers, {n_head} heads, width {n_embed}, with AdamW"
    size_only = Preset(about, OPENWEBTEXT, size(n_layer, n_head, n_embed), base=WEB_BATCH)
    return Preset(about, OPENWEBTEXT, family | size_only.settings, base=WEB_TEXT, size_alone=size_only)


# fmt: off
PRESETS = {
    "none": Preset("config.py's gpu values, even with no GPU", "stdlib", {}),
    "cpu": Preset(
        "config.py's cpu values; applied on a CPU or a Mac, if there is no preset", "stdlib",
        {x.name: x.metadata["cpu"] for x in (*fields(GPTConfig), *fields(TrainingConfig)) if "cpu" in x.metadata},
    ),
    "speedrun": Preset(
        "the lowest loss in the time, with extra parts in the model; it stacks on any size", "stdlib",
        dict(copy_attention=True, ngram_embeddings=True, head_gain=5.0, matrix_gain=12.0,
             schedule="wsd", decay_fraction=0.7, min_lr=0.0),
        is_recipe=True,
    ),
    "shakespeare-cpu": Preset(
        "nanoGPT's CPU loss of 1.88, in seconds", "shakespeare --tokenizer char",
        size(2, 2, 64, block_size=64, batch_size=32, max_iters=150, warmup_iters=0, schedule="wsd",
              decay_fraction=0.7, rate_scale=3.0, beta1=0.6, muon_momentum=0.85, eval_iters=4, head_start=True),
    ),
    "shakespeare": Preset(
        "under nanoGPT's GPU loss of 1.4697, in minutes even on a CPU", "shakespeare --tokenizer char",
        size(4, 3, 192, block_size=256, batch_size=24, max_iters=1000, schedule="wsd", decay_fraction=0.7, min_lr=0.0),
    ),
    "tinystories": Preset(
        "smolGPT's model and recipe", "tinystories --vocab_size 4096",
        size(8, 8, 512, **SMOL, mlp_ratio=8 / 3, vocab_size=4096, dropout=0.2, max_iters=30_000, warmup_iters=1000,
              batch_size=64, gradient_accumulation_steps=4, eval_interval=100, eval_iters=200, eval_train=True),
        ADAMW,
    ),
    "blockwise": Preset(
        "Blockwise LR's recipe; stack a size on it", OPENWEBTEXT,
        dict(learning_rate=6e-4, min_lr=3e-5, max_iters=50_000, warmup_iters=1000, batch_size=15,
             gradient_accumulation_steps=10, save_interval=2000, eval_train=True,
             embed_alpha=10.0, pe_alpha=10.0, qk_alpha=8.0, mlp_alpha=6.0, vo_alpha=4.0, ln_alpha=1.0),
        WEB_TEXT | GPT2 | size(*GPT2_SIZES["gpt2"]),
    ),
    "minipile": Preset(
        "stacked on blockwise: its settings for MiniPile", "minipile --tokenizer gpt2",
        dict(block_size=512, max_iters=30_000, warmup_iters=600),
    ),
    "python-90m": Preset(
        "GradCraft's model and recipe", "codeparrot --vocab_size 8192 --max_tokens 2e9",
        size(11, 12, 768, **SMOL, mlp_ratio=3.0, vocab_size=8192, adam_eps=1e-5, max_iters=6300, warmup_iters=315,
              batch_size=16, target_batch=512, log_interval=10, save_interval=500),
        ADAMW,
    ),
    "codeparrot": Preset(
        "the model and recipe of Tricycle's SmolGPT", "codeparrot --tokenizer cl100k_base --max_tokens 2e9",
        GPT2 | size(6, 6, 384, block_size=256, tie_embeddings=False, vocab_size=100_288, dropout=0.2,
                     schedule="linear", warmup_iters=100, batch_size=20, gradient_accumulation_steps=4,
                     eval_interval=250, eval_iters=128),
        ADAMW | dict(learning_rate=1e-3, min_lr=1e-4, beta2=0.99),
    ),
    **{name: sized(GPT2, *numbers) for name, numbers in GPT2_SIZES.items()},
    **{f"llama-{name}": sized(LLAMA, *numbers) for name, numbers in LLAMA_SIZES.items()},
}
# fmt: on

HELP = "presets:\n" + "\n".join(
    f"  {name:16} {p.about}\n{'':19}data: prepare.py {p.corpus}" for name, p in PRESETS.items()
)


def find(name: str) -> Preset:
    preset = PRESETS.get(name.lower()) or PRESETS.get(f"llama-{name.lower()}")
    if preset:
        return preset
    raise UserError(f"there is no preset {name!r}{did_you_mean(name, PRESETS) or '; --help lists them'}")


def find_all(names: list[str]) -> list[tuple[str, Preset]]:
    """Returns each preset with the flag that named it.

    If one of the presets is a recipe, a model preset such as `gpt2` is replaced by its size-only version.
    """
    chosen = [(f"--preset {name}", find(name)) for name in names]
    if any(preset.is_recipe for _, preset in chosen):
        return [(flag, preset.size_alone or preset) for flag, preset in chosen]
    return chosen
