"""A model that model.py cannot express, run by transformers' own module behind the methods that `GPT` offers.

No family is named here. What a model allows, such as packed rows or a loss in chunks, is found by trying it. Only the
classes that transformers itself ships are built, so no code from a model's folder is ever run.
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
from gptkiln.common.messages import first_line, import_extra
from gptkiln.device import memory, model_checks, runtime
from gptkiln.device.interface import Capabilities
from model import IGNORE

# Keys of a config that could name a kernel on the hub. `__float__` is how transformers writes an infinity.
NAMES_CODE = re.compile(r"^_(?!_float__$)|implementation$|^auto_map$|^transformers_weights$")
RANDOMNESS = re.compile(r"dropout|pdrop|jitter|layerdrop")  # keys of a config; a tune has none of it, as with ours
LEAST_FILLED = 0.75  # of a padded batch's width, by its shortest sequence


@dataclass(kw_only=True)
class HFConfig(GPTConfig):
    """`block_size`, `vocab_size` and `tie_embeddings` hold. GPTConfig's other sizes serve only for estimates."""

    transformers: str = field(repr=False)  # the model's config.json

    capabilities = Capabilities(
        follows_config=False,
        masks_packed_sequences=False,
        takes_kv_cache=False,
        has_float32_residual=False,
        has_fused_blocks=False,
    )


def library() -> Any:
    return import_extra("transformers", "'transformers>=5.27,<6'")


def cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: cleaned(item) for key, item in value.items() if not NAMES_CODE.search(key)}
    return [cleaned(item) for item in value] if isinstance(value, list) else value


def class_and_config(content: dict[str, Any], origin: object) -> tuple[Any, Any]:
    """Returns transformers' class and config for a config.json, or refuses a model that cannot be trained."""
    transformers, family = library(), content.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{origin} has model_type {family!r:.40}, which transformers {transformers.__version__} does not have.\n"
            "Try pip install --upgrade transformers. Code in a model's folder is never run."
        )
    try:
        with tempfile.TemporaryDirectory() as folder:  # only from a file does it apply all of its rules
            Path(folder, "config.json").write_text(json.dumps(cleaned(content)), encoding="utf-8")
            theirs = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        theirs.name_or_path = ""
    except Exception as error:  # its checks raise many kinds
        raise UserError(f"transformers cannot read {origin} ({first_line(error)})") from None
    kind, text = type(theirs), theirs.get_text_config()
    if getattr(theirs, "quantization_config", None) or getattr(text, "quantization_config", None):
        raise UserError(f"{origin} has a quantization_config, and such weights cannot be trained; name the original")
    # The class with the tower comes first, so that an export keeps the tower.
    mappings = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    classes = [mapping[kind] for mapping in mappings if kind in mapping]
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(theirs, "is_decoder", False)
    if getattr(theirs, "is_encoder_decoder", False) or is_encoder or not classes:
        what = "an encoder-decoder" if getattr(theirs, "is_encoder_decoder", False) else "not a causal language"
        raise UserError(f"{origin} is {what} model ({family}); gptkiln trains those that only predict the next token")
    return classes[0], theirs


def their_model(config: HFConfig) -> tuple[Any, Any]:
    """The same for one of our configs, whose vocabulary may have grown."""
    try:
        content = dict(json.loads(config.transformers))
    except (TypeError, ValueError):
        raise UserError("the model's settings for transformers are damaged") from None
    cls, theirs = class_and_config(content, "the model")
    text = theirs.get_text_config()
    sizes = [key for key, value in vars(text).items() if key.startswith("vocab_size") and value == text.vocab_size]
    text.update(dict.fromkeys(sizes, config.vocab_size))  # a model may have a further table, for each layer
    text.tie_word_embeddings = theirs.tie_word_embeddings = config.tie_embeddings
    return cls, theirs


def with_linear_layers(module: nn.Module) -> list[nn.Module]:
    """Replaces each Conv1D, which is a linear layer whose weight is transposed. Returns the new layers."""
    layers: list[nn.Module] = []
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, library().pytorch_utils.Conv1D):
                layers.append(linear := nn.Linear(child.nx, child.nf, device="meta"))
                linear.weight, linear.bias = nn.Parameter(child.weight.detach().T.contiguous()), child.bias
                setattr(parent, name, linear)
    return layers


def sequences_in(positions: list[list[int]]) -> Iterator[list[int]]:
    """Yields the slots of each whole sequence in packed rows. A position that goes back keeps what stood before it."""
    for number, row in enumerate(positions):
        slots: list[int] = []
        for slot, position in enumerate(row, number * len(row)):
            if position < len(slots):
                yield slots
                slots = slots[:position]
            slots.append(slot)
        yield slots


class Hidden:
    """What a base model returns, with nothing in it but the hidden states."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class HFModel(nn.Module):
    pe = None

    def __init__(self, config: HFConfig, whole: Any = None) -> None:
        """Without transformers' `whole` model, it builds one whose weights are yet to be given."""
        super().__init__()
        if whole is None:
            cls, theirs = their_model(config)
            text = theirs.get_text_config()
            text.update({key: 0.0 for key, x in vars(text).items() if type(x) is float and RANDOMNESS.search(key)})
            with import_extra("transformers.initialization").no_init_weights():
                whole = cls(theirs)
            whole.tie_weights()
        self.config, self.transposed = config, with_linear_layers(whole)
        decoder = whole.get_decoder()
        # These three come first, so that their weights have the names that they have in a GPT.
        self.embed, self.head = whole.get_input_embeddings(), whole.get_output_embeddings()
        lists = (module for module in decoder.modules() if isinstance(module, nn.ModuleList))
        self.blocks = max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))
        self.whole = whole.requires_grad_(False)  # a vision tower stays so
        for part in (decoder, self.head):
            part.requires_grad_(True)
        self.head_is = "plain"  # see try_head
        self.cache_is_right: dict[tuple, bool] = {}  # what decoder.py has found, for each kind of batch

    def forward(self, ids: Tensor, targets: Tensor | None = None, positions: Tensor | None = None) -> tuple[Any, Any]:
        hidden = self.hidden(ids, positions)
        if targets is None:
            return self.logits(hidden), None
        logits, total = self.head_and_loss(hidden, targets)
        return logits, total / (targets != IGNORE).sum().clamp(min=1)

    def run(self, ids: Tensor, use_cache: bool = False, **more: Any) -> tuple[Tensor, Any]:
        """Returns what `logits` takes, and transformers' cache."""
        module = self.whole if self.head_is == "inseparable" else self.whole.get_decoder()
        output = module(input_ids=ids, use_cache=use_cache, **more)
        return output[0], output.get("cache")

    def hidden(self, ids: Tensor, positions: Tensor | None = None, cache: None = None) -> Tensor:
        if positions is None or positions.dim() == 1:
            return self.run(ids)[0]
        only_restarts = (positions[:, 1:] == 0) | (positions.diff() == 1)  # a shared prompt needs a mask of ours
        if only_restarts.all() and self.keeps_packed_apart:
            return self.run(ids, position_ids=positions)[0]
        return self.unpacked(ids, positions)

    def unpacked(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Gives each sequence a row of its own. Padding on the right is harmless to any causal model."""
        tokens, places = ids.flatten().tolist(), dict[tuple[int, ...], list[list[int]]]()
        for slots in sequences_in(positions.tolist()):  # those that are the same, as padding is, are computed once
            places.setdefault(tuple(tokens[slot] for slot in slots), []).append(slots)
        waiting, parts, sources, done = sorted(places, key=len, reverse=True), [], [0] * len(tokens), 0
        while waiting:
            width = len(waiting[0])
            group = [sequence for sequence in waiting if len(sequence) >= LEAST_FILLED * width]
            rows = torch.tensor([[*sequence, *[0] * (width - len(sequence))] for sequence in group], device=ids.device)
            parts.append(self.run(rows)[0].flatten(0, 1))
            for sequence in group:
                for slots in places[sequence]:
                    for at, slot in enumerate(slots):
                        sources[slot] = done + at
                done += width
            waiting = waiting[len(group) :]
        return torch.cat(parts).index_select(0, torch.tensor(sources, device=ids.device)).view(*ids.shape, -1)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.head_is != "processed":
            return self.head(hidden) if self.head_is == "plain" else hidden
        # The model's own forward scales or caps them. It is given these states in place of its base model's.
        base = self.whole.base_model
        base.forward = lambda *arguments, **named: Hidden(hidden)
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

    def their_names(self) -> dict[str, str]:
        """transformers' name for each of our tensors."""
        tensors = self.whole.state_dict(keep_vars=True).items()
        theirs = {id(tensor): name for name, tensor in reversed(tensors)}  # a tied one keeps its first name
        names = {name: theirs[id(tensor)] for name, tensor in self.state_dict(keep_vars=True).items()}
        head = next(name for name, module in self.whole.named_modules() if module is self.head)
        return names | {"head.weight": f"{head}.weight"}

    def transposed_names(self) -> set[str]:
        return {f"{name}.weight" for name, module in self.named_modules() if module in self.transposed}

    def token_tables(self) -> set[str]:
        """The weights that have a row for each token."""
        tables = (name for name, x in self.named_modules() if getattr(x, "num_embeddings", 0) == self.config.vocab_size)
        return {f"{name}.weight" for name in tables}

    @contextlib.contextmanager
    def trial(self) -> Iterator[Tensor]:
        with runtime.evaluating(self), runtime.full_float32(), runtime.without_autocast(self.device):
            yield model_checks.fixed_ids(self, 12)  # type: ignore[arg-type]

    def gives(self, compute: Callable[[], Tensor], expected: Tensor) -> bool:
        try:
            return not model_checks.differs(compute(), expected, model_checks.rounding(self))
        except Exception as error:  # a model that does not take what is tried may raise anything
            if memory.is_out_of_memory(error):
                raise
            return False

    @torch.no_grad()
    def try_head(self) -> None:
        """Finds out whether the logits can be made from hidden states a chunk at a time, and by the head alone."""
        with self.trial() as ids:
            self.head_is, expected = "processed", self.whole(input_ids=ids, use_cache=False).logits
            if not self.gives(lambda: self.logits(self.hidden(ids)), expected):
                self.head_is = "inseparable"
                return
            large = 1000 * self.hidden(ids)[:, -1:]  # since a soft cap leaves small logits as they are
            if self.gives(lambda: self.head(large), self.logits(large)):
                self.head_is = "plain"

    @cached_property
    def keeps_packed_apart(self) -> bool:
        """Whether a sequence after another gives what it does alone. A gradient shows even the faintest leak."""
        embedded = list[Tensor]()

        def keep(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        def second_if_apart() -> Tensor:
            positions = torch.arange(ids.size(1), device=self.device) % half
            second = self.run(ids, position_ids=positions[None])[0][:, half:]
            (grad,) = torch.autograd.grad(second[..., ::2].sum(), embedded[-1])
            return second * ~grad[:, :half].any()

        with self.trial() as ids, torch.enable_grad(), self.embed.register_forward_hook(keep):
            half = (ids.size(1) + 1) // 2
            return self.gives(second_if_apart, self.run(ids[:, half:])[0])
