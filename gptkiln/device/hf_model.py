"""Wraps a Hugging Face transformers model whose architecture model.py lacks, to give it the interface in interface.py.

This file has no code for any particular architecture. Whether a model supports a feature, such as packed sequences or
computing the loss in chunks, is found out by trying the feature on a few tokens. Only classes that are part of
transformers are built, so no code from a model's folder is ever run.

A packed batch holds several sequences in each row. Its (B, T) `positions` show where each sequence starts.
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

MIN_TRANSFORMERS_VERSION = (5, 27)
REQUIREMENT = "transformers>=5.27,<6"
# Keys of config.json that could make transformers load other code, such as a kernel from the Hugging Face Hub. Keys
# that start with an underscore match too, except for `__float__`, which is how transformers stores an infinity.
CODE_LOADING_KEYS = re.compile(r"^_(?!_float__$)|implementation$|^auto_map$|^transformers_weights$")
# Keys of config.json that add noise in training. They are set to zero, as dropout is when a GPT is fine-tuned.
TRAINING_NOISE_KEYS = re.compile(r"dropout|pdrop|jitter|layerdrop")
# Sequences are padded into one batch only if the shortest has at least this fraction of the longest one's length.
MIN_LENGTH_RATIO = 0.75


@dataclass(kw_only=True)
class HFConfig(GPTConfig):
    """The config of an HFModel: the model's config.json, together with GPTConfig's fields.

    Of GPTConfig's fields, only `block_size`, `vocab_size` and `tie_embeddings` have an effect. The other fields
    describe the model approximately, for estimates such as that of its memory.
    """

    transformers: str = field(repr=False)  # the text of the model's config.json

    capabilities = Capabilities(
        follows_config=False,
        masks_packed_sequences=False,
        takes_kv_cache=False,
        has_fused_blocks=False,
    )


def import_transformers() -> Any:
    """Imports and returns transformers. Refuses an old version, which would silently ignore the `cache=` keyword."""
    requirement = shell_quote(REQUIREMENT)
    transformers = import_extra("transformers", requirement)
    version = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    if version < MIN_TRANSFORMERS_VERSION:
        raise UserError(f"transformers {transformers.__version__} is too old for this: pip install {requirement}")
    return transformers


def without_code_keys(value: Any) -> Any:
    """Returns the content of a config.json without the keys that could make transformers run other code."""
    if isinstance(value, dict):
        return {key: without_code_keys(item) for key, item in value.items() if not CODE_LOADING_KEYS.search(key)}
    return [without_code_keys(item) for item in value] if isinstance(value, list) else value


def class_and_config(content: dict[str, Any], origin: object) -> tuple[Any, Any]:
    """Returns transformers' model class and config object for a config.json. Refuses a model that cannot be trained.

    `content` is the parsed config.json. `origin` names the file or the model in error messages.
    """
    transformers = import_transformers()
    model_type = content.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{origin} has model_type {model_type!r:.40}, which transformers {transformers.__version__} "
            "does not have.\n"
            "Try pip install --upgrade transformers. Code in a model's folder is never run."
        )

    try:
        # Transformers applies all of its rules for loading a config only when it reads the config from a file..
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(without_code_keys(content)), encoding="utf-8")
            hf_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        hf_config.name_or_path = ""
    except Exception as error:  # transformers' validation raises many types of exception
        raise UserError(f"transformers cannot read {origin} ({first_line(error)})") from None

    text_config = hf_config.get_text_config()
    if getattr(hf_config, "quantization_config", None) or getattr(text_config, "quantization_config", None):
        raise UserError(f"{origin} has a quantization_config, and such weights cannot be trained; name the original")

    # A multimodal class is preferred to a text-only class, so that an exported model keeps its vision encoder.
    config_type = type(hf_config)
    mappings = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    classes = [mapping[config_type] for mapping in mappings if config_type in mapping]
    is_encoder = config_type in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(hf_config, "is_decoder", False)
    is_encoder_decoder = getattr(hf_config, "is_encoder_decoder", False)
    if is_encoder_decoder or is_encoder or not classes:
        description = "an encoder-decoder" if is_encoder_decoder else "not a causal language"
        raise UserError(
            f"{origin} is {description} model ({model_type}); gptkiln trains those that only predict the next token"
        )
    return classes[0], hf_config


def hf_class_and_config(config: HFConfig) -> tuple[Any, Any]:
    """Returns transformers' model class and config object for an HFConfig, with the HFConfig's vocabulary size."""
    try:
        content = dict(json.loads(config.transformers))
    except (TypeError, ValueError):
        raise UserError("the model's settings for transformers are damaged") from None
    model_class, hf_config = class_and_config(content, "the model")

    # The vocabulary may have grown through added tokens. Some models also have per-layer embeddings, whose size is
    # under another key that starts with "vocab_size", so all such keys are updated.
    text_config = hf_config.get_text_config()
    old_size = text_config.vocab_size
    size_keys = [key for key, value in vars(text_config).items() if key.startswith("vocab_size") and value == old_size]
    text_config.update(dict.fromkeys(size_keys, config.vocab_size))
    text_config.tie_word_embeddings = config.tie_embeddings
    hf_config.tie_word_embeddings = config.tie_embeddings
    return model_class, hf_config


def build_uninitialised(config: HFConfig) -> Any:
    """Builds transformers' model, without dropout, and leaves its weights to be loaded."""
    model_class, hf_config = hf_class_and_config(config)
    text_config = hf_config.get_text_config()
    noise_keys = [
        key for key, value in vars(text_config).items() if type(value) is float and TRAINING_NOISE_KEYS.search(key)
    ]
    text_config.update(dict.fromkeys(noise_keys, 0.0))
    with import_extra("transformers.initialization").no_init_weights():
        model = model_class(hf_config)
    model.tie_weights()
    return model


def replace_conv1d(module: nn.Module) -> list[nn.Module]:
    """Replaces each of transformers' Conv1D layers with an nn.Linear, and returns the new layers.

    Despite its name, Conv1D is a linear layer that stores its weight transposed.
    """
    layers: list[nn.Module] = []
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, import_transformers().pytorch_utils.Conv1D):
                linear = nn.Linear(child.nx, child.nf, device="meta")
                linear.weight = nn.Parameter(child.weight.detach().T.contiguous())
                linear.bias = child.bias
                setattr(parent, name, linear)
                layers.append(linear)
    return layers


def sequences_in(positions: list[list[int]]) -> Iterator[list[int]]:
    """Yields each sequence of a packed batch, as indices into the flattened batch.

    A new sequence starts wherever the position drops. If it drops to p, the new sequence shares its first p tokens with
    the previous sequence. For example, the positions 0 1 2 3 2 3 are a prompt of two tokens with two replies, and give
    the indices [0, 1, 2, 3] and [0, 1, 4, 5].
    """
    for row_index, row in enumerate(positions):
        indices: list[int] = []
        for index, position in enumerate(row, row_index * len(row)):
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
    """Gives a transformers model the same methods as model.py's `GPT`. The wrapped model is the attribute `whole`.

    `head_kind` says how the logits are computed from the hidden states. `detect_head_kind` sets it to one of:
    - "plain": the logits are the output of the head;
    - "processed": the wrapped model's `forward` scales or soft-caps the output of the head;
    - "inseparable": the head cannot be run separately, so the method `hidden` returns the logits, and the method
      `logits` returns its input unchanged.
    """

    pe = None  # GPT's learned position embedding, which this wrapper does not expose

    def __init__(self, config: HFConfig, whole: Any = None) -> None:
        """`whole` is the transformers model to wrap. If it is None, one is built with uninitialised weights."""
        super().__init__()
        if whole is None:
            whole = build_uninitialised(config)
        self.config = config
        self.former_conv1d_layers = replace_conv1d(whole)
        decoder = whole.get_decoder()

        # `embed`, `head` and `blocks` are aliases of submodules of `whole`. They are registered before `whole`, so that
        # each weight's first name in the state_dict starts as it does in a GPT.
        self.embed = whole.get_input_embeddings()
        self.head = whole.get_output_embeddings()
        module_lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
        self.blocks = max(module_lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))

        self.whole = whole.requires_grad_(False)  # only the decoder and the head are trained, not a vision encoder
        decoder.requires_grad_(True)
        self.head.requires_grad_(True)
        self.head_kind = "plain"
        # Whether decoding with the KV cache gives the right logits. inference/decoder.py tests that once for each
        # combination of padding, dtype and length, and stores the results here.
        self.cache_matches_full_forward: dict[tuple, bool] = {}

    def forward(self, ids: Tensor, targets: Tensor | None = None, positions: Tensor | None = None) -> tuple[Any, Any]:
        hidden = self.hidden(ids, positions)
        if targets is None:
            return self.logits(hidden), None
        logits, total = self.head_and_loss(hidden, targets)
        return logits, total / (targets != IGNORE).sum().clamp(min=1)

    def run(self, ids: Tensor, use_cache: bool = False, **kwargs: Any) -> tuple[Tensor, Any]:
        """Runs the wrapped model. Returns the input for the method `logits`, and transformers' KV cache."""
        module = self.whole if self.head_kind == "inseparable" else self.whole.get_decoder()
        output = module(input_ids=ids, use_cache=use_cache, **kwargs)
        return output[0], output.get("cache")

    def hidden(self, ids: Tensor, positions: Tensor | None = None, cache: None = None) -> Tensor:
        if positions is None or positions.dim() == 1:
            return self.run(ids)[0]
        # transformers can separate packed sequences whose positions restart at 0, but not replies that share a prompt.
        restarts_or_continues = (positions[:, 1:] == 0) | (positions.diff() == 1)
        if restarts_or_continues.all() and self.keeps_packed_apart:
            return self.run(ids, position_ids=positions)[0]
        return self.run_unpacked(ids, positions)

    def run_unpacked(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Runs each sequence of a packed batch in a separate row, and returns the hidden states packed again."""
        tokens = ids.flatten().tolist()
        # Identical sequences are computed only once. Padding makes many: each padding token is a one-token sequence.
        occurrences: dict[tuple[int, ...], list[list[int]]] = {}
        for indices in sequences_in(positions.tolist()):
            occurrences.setdefault(tuple(tokens[index] for index in indices), []).append(indices)

        remaining = sorted(occurrences, key=len, reverse=True)
        outputs = []
        output_indices = [0] * len(tokens)  # for each packed token, its index in the concatenated outputs
        offset = 0
        while remaining:
            # Sequences of similar length make one batch. Padding on the right is harmless to any causal model.
            padded_length = len(remaining[0])
            group = [sequence for sequence in remaining if len(sequence) >= MIN_LENGTH_RATIO * padded_length]
            padded = [list(sequence) + [0] * (padded_length - len(sequence)) for sequence in group]
            outputs.append(self.run(torch.tensor(padded, device=ids.device))[0].flatten(0, 1))
            for sequence in group:
                for indices in occurrences[sequence]:
                    for position, index in enumerate(indices):
                        output_indices[index] = offset + position
                offset += padded_length
            remaining = remaining[len(group) :]
        return torch.cat(outputs).index_select(0, torch.tensor(output_indices, device=ids.device)).view(*ids.shape, -1)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.head_kind == "plain":
            return self.head(hidden)
        if self.head_kind == "inseparable":
            return hidden
        # The scaling or soft-capping is inside the wrapped model's `forward`. To run only that part, the base model's
        # `forward` is briefly replaced with a function that returns `hidden`.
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
        """The sequence length above which LongRoPE switches to other frequencies, or None if the model lacks LongRoPE.

        The switch affects all the positions of a sequence, including the earlier ones.
        """
        rope = getattr(self.whole.config.get_text_config(), "rope_parameters", None) or {}
        for settings in (rope, *rope.values()):  # each type of layer may have separate RoPE settings
            if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
                return settings["original_max_position_embeddings"]
        return None

    # For loading and export

    def hf_tensor_names(self) -> dict[str, str]:
        """Maps each name in this wrapper's state_dict to the name of the same tensor in the transformers model."""
        tensors = self.whole.state_dict(keep_vars=True).items()
        # The order is reversed so that a tied tensor, which has two names, ends up with the first name.
        hf_names_by_id = {id(tensor): name for name, tensor in reversed(tensors)}
        names = {name: hf_names_by_id[id(tensor)] for name, tensor in self.state_dict(keep_vars=True).items()}
        head_name = next(name for name, module in self.whole.named_modules() if module is self.head)
        return names | {"head.weight": f"{head_name}.weight"}

    def transposed_names(self) -> set[str]:
        """Returns the names of the weights that transformers stores transposed."""
        return {f"{name}.weight" for name, module in self.named_modules() if module in self.former_conv1d_layers}

    def token_embeddings(self) -> set[str]:
        """Returns the names of the embeddings that have a row for each token."""
        return {
            f"{name}.weight"
            for name, module in self.named_modules()
            if getattr(module, "num_embeddings", 0) == self.config.vocab_size
        }

    # Testing which features the wrapped model supports

    @contextlib.contextmanager
    def checking(self) -> Iterator[Tensor]:
        """Yields a few token ids to test with, and meanwhile keeps the model in eval mode without autocast or TF32."""
        with runtime.evaluating(self), runtime.full_float32(), runtime.without_autocast(self.device):
            yield model_checks.fixed_ids(self, 12)

    def agrees(self, compute: Callable[[], Tensor], expected: Tensor) -> bool:
        """Whether `compute` runs without an error, and gives the expected result."""
        try:
            return not model_checks.differs(compute(), expected, model_checks.rounding_tolerance(self))
        except Exception as error:  # a model that lacks the feature under test may raise any exception
            if memory.is_out_of_memory(error):
                raise
            return False

    @torch.no_grad()
    def detect_head_kind(self) -> None:
        """Sets `head_kind`, by comparing each way of computing the logits with the wrapped model's own logits."""
        with self.checking() as ids:
            expected = self.whole(input_ids=ids, use_cache=False).logits
            self.head_kind = "processed"
            if not self.agrees(lambda: self.logits(self.hidden(ids)), expected):
                self.head_kind = "inseparable"
                return
            large_hidden = 1000 * self.hidden(ids)[:, -1:]  # a soft cap would go unnoticed on small logits
            if self.agrees(lambda: self.head(large_hidden), self.logits(large_hidden)):
                self.head_kind = "plain"

    @cached_property
    def keeps_packed_apart(self) -> bool:
        """Whether a sequence that is packed after another sequence gets the same hidden states as it does alone."""
        embeddings: list[Tensor] = []

        def keep_embedding(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            embeddings.append(output.detach().requires_grad_())
            return embeddings[-1].clone()

        def second_sequence() -> Tensor:
            """Returns the second sequence's hidden states, or zeros if they depend on the first sequence.

            The dependence is tested with a gradient, which reveals even an influence that is too small to see in the
            hidden states.
            """
            positions = torch.arange(ids.size(1), device=self.device) % half
            second = self.run(ids, position_ids=positions[None])[0][:, half:]
            (grad,) = torch.autograd.grad(second[..., ::2].sum(), embeddings[-1])
            leaks = grad[:, :half].any()
            return second * ~leaks

        with self.checking() as ids, torch.enable_grad(), self.embed.register_forward_hook(keep_embedding):
            half = (ids.size(1) + 1) // 2
            return self.agrees(second_sequence, self.run(ids[:, half:])[0])
