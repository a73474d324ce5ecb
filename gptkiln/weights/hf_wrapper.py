"""Runs the GPT of model.py as a causal language model in transformers.

`convert.py --to hf` copies this file into an export, as modeling_gptkiln.py, beside the model's own code. There it
needs only torch and transformers. gptkiln itself imports only such copies, and never this original.

    model = AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)

Shapes: B sequences, T tokens, C = the model's width.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from config import GPTConfig
from model import GPT, KVCache


class GPTKilnConfig(PreTrainedConfig):
    """The export's config. `gpt_config` has GPTConfig's fields. `uses_kv_cache` is False if a cache changes logits."""

    model_type = "gptkiln"


def gpt_config_from(values: dict[str, Any]) -> GPTConfig:
    """Builds a GPTConfig from the values in config.json, where its tuples have become lists."""
    values = dict(values)
    for field in dataclasses.fields(GPTConfig):
        if "tuple" in str(field.type) and isinstance(values.get(field.name), list):
            values[field.name] = tuple(values[field.name])
    return GPTConfig(**values)


def tied_names(model: nn.Module) -> dict[str, str]:
    """Maps the second and later names of each shared tensor, such as a tied head, to the tensor's first name."""
    first_names: dict[int, str] = {}
    tied = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_name = first_names.setdefault(id(tensor), name)
        if first_name != name:
            tied[name] = first_name
    return tied


class DecodingCache:
    """What `generate` carries from one token to the next.

    It has the ids as well as the keys and values, so that the sequences can be run again when the KVCache is full.
    """

    is_compileable = False

    def __init__(self, ids: Tensor, kv_cache: KVCache | None) -> None:
        self.ids = ids  # (B, T), with their padding
        self.kv_cache = kv_cache

    def get_seq_length(self) -> int:
        return self.ids.size(1)

    def reorder_cache(self, beams: Tensor) -> None:
        """Keeps the sequences whose indices are in `beams`, in that order. Beam search calls this."""
        self.ids = self.ids[beams]
        if self.kv_cache is not None:
            self.kv_cache.batch = len(beams)
            self.kv_cache.stores = [[buffer[beams] for buffer in store] for store in self.kv_cache.stores]


class GPTKilnForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = GPTKilnConfig
    _is_stateful = True  # the cache cannot be rolled back, so transformers refuses assisted generation

    def __init__(self, config: GPTKilnConfig) -> None:
        super().__init__(config)
        # transformers builds a model on the meta device, which would lose any tensor that is computed and not saved.
        with torch.device("cpu"):
            self.gpt = GPT(gpt_config_from(config.gpt_config))
        self.unsaved_buffers = dict(self.named_non_persistent_buffers())
        self._tied_weights_keys = tied_names(self)
        self.post_init()

    def initialize_weights(self) -> None:
        """Restores the non-persistent buffers, which loading has emptied. GPT initialises its own weights."""
        for name, value in self.unsaved_buffers.items():
            self.get_buffer(name).copy_(value)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # `forward` makes a DecodingCache

    def get_input_embeddings(self) -> nn.Module:
        return self.gpt.embed

    def get_output_embeddings(self) -> nn.Module:
        return self.gpt.head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DecodingCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Takes the usual arguments of a causal language model. Padding may be on either side."""
        cache = cache or kwargs.get("past_key_values")  # transformers' older name for the same argument
        ids = input_ids if cache is None else torch.cat([cache.ids, input_ids], dim=1)
        # (B, T): False at padding
        is_real_token = torch.ones_like(ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if is_real_token.shape != ids.shape:
            raise ValueError("attention_mask must have one value for each token, including those in the cache")

        kv_cache = cache.kv_cache if cache is not None else None
        if kv_cache is not None and input_ids.size(1) == 1 and can_decode_from_cache(kv_cache, is_real_token):
            hidden = self.hidden_of_next_token(input_ids, is_real_token, kv_cache)
        elif cache is None and position_ids is not None and has_packed_sequences(position_ids, is_real_token):
            hidden = self.gpt.hidden(ids, position_ids.expand_as(ids))  # several sequences packed into each row
        else:
            if logits_to_keep == 1:  # generation may go on past the context, and then sees only the latest tokens
                is_real_token = keep_last_tokens(is_real_token, self.gpt.config.block_size)
            kv_cache = self.new_kv_cache(is_real_token) if use_cache else None
            hidden = self.hidden_of_all_tokens(ids, is_real_token, kv_cache)[:, -input_ids.size(1) :]

        # The GPT's vocabulary may be padded to a round size, with ids that the tokenizer does not have.
        logits = self.gpt.logits(hidden[:, -logits_to_keep:])[..., : self.config.vocab_size].contiguous()
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        new_cache: Any = DecodingCache(ids, kv_cache) if use_cache else None
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=new_cache)

    def new_kv_cache(self, is_real_token: Tensor) -> KVCache | None:
        """Returns a cache with room for the sequences to double in length, or None if a cache is of no use."""
        longest = int(is_real_token.sum(1).max())
        block_size = self.gpt.config.block_size
        if not self.config.uses_kv_cache or longest >= block_size:
            return None
        return KVCache(len(is_real_token), min(2 * longest, block_size), self.dtype)

    def hidden_of_all_tokens(self, ids: Tensor, is_real_token: Tensor, kv_cache: KVCache | None) -> Tensor:
        """Returns (B, T, C). GPT takes no padding mask, so padding is moved to the right, where no token sees it."""
        longest = int(is_real_token.sum(1).max())
        padding_last_order = (~is_real_token).byte().argsort(dim=1, stable=True)
        if kv_cache is not None:
            kv_cache.span = longest  # the number of cache slots that attention reads
        hidden = self.gpt.hidden(ids.gather(1, padding_last_order[:, :longest]), None, kv_cache)

        positions = (is_real_token.cumsum(1) - 1).clamp(min=0)  # where each token was moved to
        return hidden.take_along_dim(positions[:, :, None], dim=1)

    def hidden_of_next_token(self, next_ids: Tensor, is_real_token: Tensor, kv_cache: KVCache) -> Tensor:
        """Returns (B, 1, C). Each sequence has its own position, so its next token overwrites its padding."""
        lengths = is_real_token.sum(1, keepdim=True)
        kv_cache.span = int(lengths.max())
        return self.gpt.hidden(next_ids, lengths - 1, kv_cache)


def can_decode_from_cache(kv_cache: KVCache, is_real_token: Tensor) -> bool:
    """Whether every sequence has a new token, and the cache has room for it."""
    return bool(is_real_token[:, -1].all()) and int(is_real_token.sum(1).max()) <= kv_cache.length


def has_packed_sequences(position_ids: Tensor, is_real_token: Tensor) -> bool:
    """Whether the positions start again between two tokens of a row, as they do when sequences are packed."""
    return bool(((position_ids.diff() <= 0) & is_real_token[:, 1:] & is_real_token[:, :-1]).any())


def keep_last_tokens(is_real_token: Tensor, count: int) -> Tensor:
    """Returns the mask with only the last `count` tokens of each sequence left in it."""
    later_tokens = is_real_token.sum(1, keepdim=True) - is_real_token.cumsum(1)
    return is_real_token & (later_tokens < count)
