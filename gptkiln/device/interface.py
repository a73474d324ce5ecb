"""What the package needs of a model. model.py's `GPT` and hf_model.py's `HFModel` both offer it.

Only the code that loads or exports a model knows which of the two it has. The rest uses the members of `LanguageModel`,
and asks `capabilities` about the few things that one model can do and another cannot.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from config import GPTConfig


class LanguageModel(Protocol):
    """An `nn.Module` that predicts the next token. model.py shows what each member does, and with which shapes."""

    @property
    def config(self) -> GPTConfig: ...

    @property
    def device(self) -> torch.device: ...

    # The optimizer, LoRA and compilation find their way around a model by these four.

    @property
    def embed(self) -> nn.Embedding: ...

    @property
    def pe(self) -> nn.Embedding | None: ...

    @property
    def blocks(self) -> nn.ModuleList: ...

    @property
    def head(self) -> nn.Linear: ...

    def forward(self, ids: Tensor, targets: Tensor | None = None, positions: Tensor | None = None) -> tuple[Any, Any]:
        """Returns the logits and, if there are targets, the mean loss, which it gets from `head_and_loss`."""

    def hidden(self, ids: Tensor, positions: Tensor | None = None, cache: Any = None) -> Tensor:
        """Returns the hidden states that `logits` takes."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits for any of the positions in `hidden`, so that it can be called on chunks."""

    def token_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Returns the loss of each token."""

    def head_and_loss(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits and the summed loss."""

    def parameter_count(self) -> int: ...

    # A Protocol cannot inherit from `nn.Module`, so these two stand for all that a module has.

    @property
    def __call__(self) -> Any: ...

    def __getattr__(self, name: str) -> Any: ...


@dataclass(frozen=True)
class Capabilities:
    """What differs between models. The defaults are those of model.py, which therefore need not declare any."""

    # GPTConfig's fields build the model. If not, they only describe it: setting `dropout` or `rope_base` would have no
    # effect, and its context cannot grow.
    follows_config: bool = True

    # Packed sequences run as they are, behind an attention mask. If not, the model copies each sequence into a row of
    # its own, so its shapes change from batch to batch, and a prompt that is shared is still computed many times.
    masks_packed_sequences: bool = True

    # `hidden` takes model.py's KVCache, whose shapes are static. If not, the model has `run`, with a cache that grows,
    # and `rope_switch`.
    takes_kv_cache: bool = True

    # The norms and activations are fused. If not, they keep float32 copies, which about doubles a block's memory.
    has_fused_blocks: bool = True


def capabilities(config: GPTConfig) -> Capabilities:
    """Returns what a model with this config can do. The planner needs to know that before there is a model."""
    return getattr(config, "capabilities", Capabilities())


def unwrapped(model: LanguageModel) -> Any:
    """Returns the module that the model wraps, or the model itself. A wrapper's own submodules are only aliases."""
    return getattr(model, "wrapped_module", model)
