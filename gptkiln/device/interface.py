"""The interface that gptkiln needs from a model. model.py's `GPT` and hf_model.py's `HFModel` both implement it.

Only the code that loads or exports a model knows which of the two classes it has. All other code uses the members of
`LanguageModel`, and calls `capabilities` for the few features that only one of the classes supports.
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

    # The optimizer, LoRA and compilation locate a model's parts through the next four properties: the token embedding,
    # the learned position embedding (`pe`), the transformer blocks, and the output head.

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
        """Returns the final hidden states, which are the input of the method `logits`."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits for these hidden states, which may be those of only a chunk of the tokens."""

    def token_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Returns the loss of each token."""

    def head_and_loss(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits and the summed loss."""

    def parameter_count(self) -> int: ...

    # A Protocol cannot inherit from `nn.Module`, so the next two members let a type checker accept a call of the model
    # and any other attribute of a module.

    @property
    def __call__(self) -> Any: ...

    def __getattr__(self, name: str) -> Any: ...


@dataclass(frozen=True)
class Capabilities:
    """The features in which `GPT` and `HFModel` differ. The defaults describe `GPT`."""

    # Whether the model is built from GPTConfig's fields. If False, the fields only describe the model: setting
    # `dropout` or `rope_base` would have no effect, and the context length cannot be increased.
    follows_config: bool = True

    # Whether an attention mask separates the sequences that are packed into one row of a batch. If False, the model may
    # copy each sequence into a separate row. Tensor shapes then change from batch to batch, and a prompt that several
    # replies share is computed once for each reply.
    masks_packed_sequences: bool = True

    # Whether the method `hidden` accepts model.py's KVCache, whose shapes are static. If False, generation uses
    # `HFModel.run` with transformers' cache, which grows with each token, and must respect `HFModel.rope_switch`.
    takes_kv_cache: bool = True

    # Whether the norms and activations use fused operations. If False, they keep float32 copies of their inputs for the
    # backward pass, which about doubles the activation memory of a transformer block.
    has_fused_blocks: bool = True


def capabilities(config: GPTConfig) -> Capabilities:
    """Returns what a model with this config supports. It takes a config, since a run is planned without a model."""
    return getattr(config, "capabilities", Capabilities())


def unwrapped(model: LanguageModel) -> Any:
    """Returns the transformers model inside an HFModel, or any other model unchanged.

    An HFModel's `embed`, `head` and `blocks` are only aliases of modules inside the transformers model.
    """
    return getattr(model, "wrapped_module", model)
