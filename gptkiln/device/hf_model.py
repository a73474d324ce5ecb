"""Wraps a model from transformers that model.py cannot express, so that it has the interface in interface.py.

No family is named here. What a model allows, such as packed sequences or a loss in chunks, is found by trying it. Only
the classes that transformers itself ships are built, so no code from a model's folder is ever run.
"""

import contextlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import GPTConfig, UserError
from gptkiln.common.messages import first_line, import_extra, shell_quote
from gptkiln.device import memory, model_checks, runtime
from gptkiln.device.interface import Capabilities
from model import IGNORE

OLDEST_VERSION = (5, 27)  # of transformers
REQUIREMENT = "transformers>=5.27,<6"
# Keys of a config that could name a kernel on the hub. `__float__` is how transformers writes an infinity.
CODE_KEYS = re.compile(r"^_(?!_float__$)|implementation$|^auto_map$|^transformers_weights$")
# Keys of a config that add noise in training. They are set to zero, as dropout is when one of our models is fine-tuned.
NOISE_KEYS = re.compile(r"dropout|pdrop|jitter|layerdrop")
MIN_FILL = 0.75  # sequences are padded into one batch only if the shortest fills this much of it


@dataclass(kw_only=True)
class HFConfig(GPTConfig):
    """Of GPTConfig's fields, only `block_size`, `vocab_size` and `tie_embeddings` apply. The rest are estimates."""

    transformers: str = field(repr=False)  # the model's config.json

    capabilities = Capabilities(
        follows_config=False,
        masks_packed_sequences=False,
        takes_kv_cache=False,
        has_fused_blocks=False,
    )


def library() -> Any:
    """Imports transformers. An older version would take `cache=` for an unknown keyword, and ignore it."""
    requirement = shell_quote(REQUIREMENT)
    transformers = import_extra("transformers", requirement)
    version = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    if version < OLDEST_VERSION:
        raise UserError(f"transformers {transformers.__version__} is too old for this: pip install {requirement}")
    return transformers


def cleaned(value: Any) -> Any:
    """Returns the content of a config.json without the keys that could make transformers run other code."""
    if isinstance(value, dict):
        return {key: cleaned(item) for key, item in value.items() if not CODE_KEYS.search(key)}
    return [cleaned(item) for item in value] if isinstance(value, list) else value


def class_and_config(content: dict[str, Any], origin: object) -> tuple[Any, Any]:
    """Returns transformers' class and config for a config.json, or refuses a model that cannot be trained."""
    transformers = library()
    family = content.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{origin} has model_type {family!r:.40}, which transformers {transformers.__version__} does not have.\n"
            "Try pip install --upgrade transformers. Code in a model's folder is never run."
        )

    try:
        with tempfile.TemporaryDirectory() as folder:  # it applies all of its rules only to a file
            Path(folder, "config.json").write_text(json.dumps(cleaned(content)), encoding="utf-8")
            theirs = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        theirs.name_or_path = ""
    except Exception as error:  # its checks raise many kinds
        raise UserError(f"transformers cannot read {origin} ({first_line(error)})") from None

    text_config = theirs.get_text_config()
    if getattr(theirs, "quantization_config", None) or getattr(text_config, "quantization_config", None):
        raise UserError(f"{origin} has a quantization_config, and such weights cannot be trained; name the original")

    # The class with a vision tower comes first, so that an export keeps the tower.
    kind = type(theirs)
    mappings = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    classes = [mapping[kind] for mapping in mappings if kind in mapping]
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(theirs, "is_decoder", False)
    is_encoder_decoder = getattr(theirs, "is_encoder_decoder", False)
    if is_encoder_decoder or is_encoder or not classes:
        what = "an encoder-decoder" if is_encoder_decoder else "not a causal language"
        raise UserError(f"{origin} is {what} model ({family}); gptkiln trains those that only predict the next token")
    return classes[0], theirs


def their_model(config: HFConfig) -> tuple[Any, Any]:
    """Returns transformers' class and config for one of our configs, whose vocabulary may have grown."""
    try:
        content = dict(json.loads(config.transformers))
    except (TypeError, ValueError):
        raise UserError("the model's settings for transformers are damaged") from None
    model_class, theirs = class_and_config(content, "the model")

    # A model may have a further embedding for each layer, with a key of its own for the vocabulary's size.
    text_config = theirs.get_text_config()
    old_size = text_config.vocab_size
    size_keys = [key for key, value in vars(text_config).items() if key.startswith("vocab_size") and value == old_size]
    text_config.update(dict.fromkeys(size_keys, config.vocab_size))
    text_config.tie_word_embeddings = config.tie_embeddings
    theirs.tie_word_embeddings = config.tie_embeddings
    return model_class, theirs


def build_uninitialised(config: HFConfig) -> Any:
    """Builds transformers' model, without dropout, and leaves its weights to be loaded."""
    model_class, theirs = their_model(config)
    text_config = theirs.get_text_config()
    noise_keys = [key for key, value in vars(text_config).items() if type(value) is float and NOISE_KEYS.search(key)]
    text_config.update(dict.fromkeys(noise_keys, 0.0))
    with import_extra("transformers.initialization").no_init_weights():
        model = model_class(theirs)
    model.tie_weights()
    return model


def replace_conv1d(module: nn.Module) -> list[nn.Module]:
    """Replaces each Conv1D, which is a linear layer whose weight is transposed. Returns the new layers."""
    layers: list[nn.Module] = []
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, library().pytorch_utils.Conv1D):
                linear = nn.Linear(child.nx, child.nf, device="meta")
                linear.weight = nn.Parameter(child.weight.detach().T.contiguous())
                linear.bias = child.bias
                setattr(parent, name, linear)
                layers.append(linear)
    return layers


def sequences_in(positions: list[list[int]]) -> Iterator[list[int]]:
    """Yields each sequence of a packed batch, as indices into the flattened batch.

    Where a position goes back, a new sequence starts. It shares the tokens before that position, such as a prompt.
    """
    for number, row in enumerate(positions):
        indices: list[int] = []
        for index, position in enumerate(row, number * len(row)):
            if position < len(indices):
                yield indices
                indices = indices[:position]
            indices.append(index)
        yield indices


class HiddenOnlyOutput:
    """Imitates what a base model of transformers returns, with nothing in it but the hidden states."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class HFModel(nn.Module):
    """transformers' model, which is `whole`, behind the methods of `GPT`.

    `head_is` says how the logits follow from the hidden states, which `try_head` finds out:
    - "plain": they are the head's output;
    - "processed": the model's own `forward` then scales or caps them;
    - "inseparable": the head cannot be run apart, so `hidden` returns the logits, and `logits` passes them on.
    """

    pe = None

    def __init__(self, config: HFConfig, whole: Any = None) -> None:
        """Without `whole`, it builds a model whose weights are yet to be loaded."""
        super().__init__()
        if whole is None:
            whole = build_uninitialised(config)
        self.config = config
        self.transposed = replace_conv1d(whole)
        decoder = whole.get_decoder()

        # These three aliases come first, so that their weights have the names that they have in a GPT.
        self.embed = whole.get_input_embeddings()
        self.head = whole.get_output_embeddings()
        lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
        self.blocks = max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))

        self.whole = whole.requires_grad_(False)  # a vision tower stays frozen
        decoder.requires_grad_(True)
        self.head.requires_grad_(True)
        self.head_is = "plain"
        self.cache_is_right: dict[tuple, bool] = {}  # what decoder.py has found, for each kind of batch

    def forward(self, ids: Tensor, targets: Tensor | None = None, positions: Tensor | None = None) -> tuple[Any, Any]:
        hidden = self.hidden(ids, positions)
        if targets is None:
            return self.logits(hidden), None
        logits, total = self.head_and_loss(hidden, targets)
        return logits, total / (targets != IGNORE).sum().clamp(min=1)

    def run(self, ids: Tensor, use_cache: bool = False, **kwargs: Any) -> tuple[Tensor, Any]:
        """Returns what `logits` takes, and transformers' cache."""
        module = self.whole if self.head_is == "inseparable" else self.whole.get_decoder()
        output = module(input_ids=ids, use_cache=use_cache, **kwargs)
        return output[0], output.get("cache")

    def hidden(self, ids: Tensor, positions: Tensor | None = None, cache: None = None) -> Tensor:
        if positions is None or positions.dim() == 1:
            return self.run(ids)[0]
        # transformers can tell sequences apart whose positions restart at 0, but not replies that share a prompt.
        only_restarts = (positions[:, 1:] == 0) | (positions.diff() == 1)
        if only_restarts.all() and self.keeps_packed_apart:
            return self.run(ids, position_ids=positions)[0]
        return self.run_unpacked(ids, positions)

    def run_unpacked(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Runs each sequence of a packed batch in a row of its own, and returns the hidden states packed again."""
        tokens = ids.flatten().tolist()
        # Equal sequences, as the padding's are, are computed only once.
        occurrences: dict[tuple[int, ...], list[list[int]]] = {}
        for indices in sequences_in(positions.tolist()):
            occurrences.setdefault(tuple(tokens[index] for index in indices), []).append(indices)

        waiting = sorted(occurrences, key=len, reverse=True)
        outputs = []
        sources = [0] * len(tokens)  # for each packed token, its index in the concatenated outputs
        offset = 0
        while waiting:
            # Sequences of similar length make one batch. Padding on the right is harmless to any causal model.
            width = len(waiting[0])
            group = [sequence for sequence in waiting if len(sequence) >= MIN_FILL * width]
            padded = [list(sequence) + [0] * (width - len(sequence)) for sequence in group]
            outputs.append(self.run(torch.tensor(padded, device=ids.device))[0].flatten(0, 1))
            for sequence in group:
                for indices in occurrences[sequence]:
                    for position, index in enumerate(indices):
                        sources[index] = offset + position
                offset += width
            waiting = waiting[len(group) :]
        return torch.cat(outputs).index_select(0, torch.tensor(sources, device=ids.device)).view(*ids.shape, -1)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.head_is == "plain":
            return self.head(hidden)
        if self.head_is == "inseparable":
            return hidden
        # The model's own forward scales or caps them. It is given these states in place of its base model's.
        base = self.whole.base_model
        base.forward = lambda *args, **kwargs: HiddenOnlyOutput(hidden)
        try:
            return self.whole(input_ids=hidden.new_zeros(hidden.shape[:-1], dtype=torch.long)).logits
        finally:
            del base.forward

    def token_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")

    def head_and_loss(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(hidden)
        return logits, self.token_losses(logits.flatten(0, -2).float(), targets.flatten()).sum()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def wrapped_module(self) -> nn.Module:
        return self.whole

    def parameter_count(self) -> int:
        return sum(p.numel() for p in self.parameters())

    @cached_property
    def rope_switch(self) -> int | None:
        """The length past which LongRoPE changes its frequencies for all of a sequence, or None for any other RoPE."""
        rope = getattr(self.whole.config.get_text_config(), "rope_parameters", None) or {}
        for settings in (rope, *rope.values()):  # each type of layer may have its own
            if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
                return settings["original_max_position_embeddings"]
        return None

    # For loading and export

    def their_names(self) -> dict[str, str]:
        """Returns transformers' name for each of our tensors."""
        tensors = self.whole.state_dict(keep_vars=True).items()
        theirs = {id(tensor): name for name, tensor in reversed(tensors)}  # a tied one keeps its first name
        names = {name: theirs[id(tensor)] for name, tensor in self.state_dict(keep_vars=True).items()}
        head = next(name for name, module in self.whole.named_modules() if module is self.head)
        return names | {"head.weight": f"{head}.weight"}

    def transposed_names(self) -> set[str]:
        """Returns the names of the weights that transformers stores transposed."""
        return {f"{name}.weight" for name, module in self.named_modules() if module in self.transposed}

    def token_tables(self) -> set[str]:
        """Returns the names of the embeddings that have a row for each token."""
        return {
            f"{name}.weight"
            for name, module in self.named_modules()
            if getattr(module, "num_embeddings", 0) == self.config.vocab_size
        }

    # Finding out what the model allows

    @contextlib.contextmanager
    def checking(self) -> Iterator[Tensor]:
        """Yields a few token ids, with the model in eval mode and at its full precision."""
        with runtime.evaluating(self), runtime.full_float32(), runtime.without_autocast(self.device):
            yield model_checks.fixed_ids(self, 12)

    def agrees(self, compute: Callable[[], Tensor], expected: Tensor) -> bool:
        """Whether `compute` runs without an error, and gives the expected result."""
        try:
            return not model_checks.differs(compute(), expected, model_checks.rounding_tolerance(self))
        except Exception as error:  # a model that does not take what is tried may raise anything
            if memory.is_out_of_memory(error):
                raise
            return False

    @torch.no_grad()
    def try_head(self) -> None:
        """Sets `head_is`, by comparing each way of computing the logits with transformers' own."""
        with self.checking() as ids:
            expected = self.whole(input_ids=ids, use_cache=False).logits
            self.head_is = "processed"
            if not self.agrees(lambda: self.logits(self.hidden(ids)), expected):
                self.head_is = "inseparable"
                return
            large = 1000 * self.hidden(ids)[:, -1:]  # since a soft cap leaves small logits as they are
            if self.agrees(lambda: self.head(large), self.logits(large)):
                self.head_is = "plain"

    @cached_property
    def keeps_packed_apart(self) -> bool:
        """Whether a sequence that is packed after another gives what it does alone."""
        embeddings: list[Tensor] = []

        def keep_embedding(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            embeddings.append(output.detach().requires_grad_())
            return embeddings[-1].clone()

        def second_sequence() -> Tensor:
            """Returns its hidden states, or zeros if they depend on the first. A gradient shows the faintest leak."""
            positions = torch.arange(ids.size(1), device=self.device) % half
            second = self.run(ids, position_ids=positions[None])[0][:, half:]
            (grad,) = torch.autograd.grad(second[..., ::2].sum(), embeddings[-1])
            leaks = grad[:, :half].any()
            return second * ~leaks

        with self.checking() as ids, torch.enable_grad(), self.embed.register_forward_hook(keep_embedding):
            half = (ids.size(1) + 1) // 2
            return self.agrees(second_sequence, self.run(ids[:, half:])[0])
