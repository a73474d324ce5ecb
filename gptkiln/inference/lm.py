"""The `LM` that `pretrained.load` returns: a model and its tokenizer, ready to generate and to score text."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from config import UserError
from gptkiln.common import flags
from gptkiln.common.messages import say
from gptkiln.common.options import Sampling
from gptkiln.corpus.chat import Message, Template, Tools, ready_for_chat
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device import fused_ops, memory, meta_model, model_checks, runtime
from gptkiln.inference.generate import check_sampling, completions, prompt_ids, seeded_generator
from gptkiln.inference.scoring import log_probabilities
from gptkiln.weights import checkpoint, dtype_trial, inheritance, precision
from gptkiln.weights.checkpoint import Checkpoint
from model import GPT


def fits_in_float32(saved: Checkpoint, device: torch.device) -> bool:
    return 4 * sum(weight.numel() for weight in saved.weights.values()) <= 0.7 * memory.total_memory(device)


def automatic_dtype(saved: Checkpoint, device: torch.device) -> torch.dtype:
    """Returns the dtype that `--dtype auto` tries.

    On a GPU that supports it, that is bfloat16 in two cases: if float32 would not fit in memory, or if the model was
    published in bfloat16 and rounding to it keeps nearly all of any fine-tuning update.
    Otherwise it is float32.
    """
    if device.type != "cuda" or not runtime.has_native_bf16(device):
        return torch.float32
    if not fits_in_float32(saved, device):
        return torch.bfloat16
    if saved.dtype == torch.bfloat16 and saved.preserves_fine_tuning(saved.dtype):
        return torch.bfloat16
    return torch.float32


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and "content" in value


class LM:
    """A loaded checkpoint and its tokenizer, with methods to generate text, chat and compute log-probabilities."""

    def __init__(self, saved: Checkpoint, device: str | None = None, dtype: str = "float32") -> None:
        """`device` and `dtype` take the same values as sample.py's --device and --dtype."""
        self.saved = saved
        self.config = saved.config
        self.tokenizer = saved.tokenizer
        self.device = device
        self.dtype = dtype
        # A small subset of the weights as they were before any fine-tuning. `save` stores it, so that an export can
        # tell whether a lower precision would round away the fine-tuning update.
        self.before_tuning = saved.before_tuning or precision.sample_before_tuning(saved.weights)

    @cached_property
    def built_model(self) -> GPT:
        """The model that generates and scores. It is built on first use."""
        device = runtime.pick_device(self.device)
        dtype = automatic_dtype(self.saved, device) if self.dtype == "auto" else getattr(torch, self.dtype)
        if self.dtype != "auto" or dtype == torch.float32:
            return self.build(device, dtype)

        # Compute the float32 reference logits first, while the device's memory is still free.
        ref_logits = dtype_trial.float32_logits(self.saved, device)
        model = self.build(device, dtype)
        problem = dtype_trial.difference(dtype_trial.logits_of(self.saved, model), ref_logits, dtype)
        if not problem:
            return model
        if not fits_in_float32(self.saved, device):
            say(f"warning: this model {problem}, and float32 would not fit here; --device cpu runs it in float32")
            return model
        say(f"running in float32, since this model {problem}")
        del model  # free its memory before the float32 model is built
        return self.build(device, torch.float32)

    def build(self, device: torch.device, dtype: torch.dtype) -> GPT:
        if not self.saved.preserves_fine_tuning(dtype):
            say(f"warning: {dtype} rounds away a part of this model's fine-tuning; --dtype float32 keeps all of it")
        model = self.model(device, dtype)
        if dtype != torch.float32:
            # Centring the LM head's weight reduces the rounding error of 16-bit logits.
            fused_ops.centre_head(model, self.saved.weights.get("head.weight", self.saved.weights["embed.weight"]))
        return model

    def model(self, device: torch.device | str | None = None, dtype: torch.dtype = torch.float32) -> GPT:
        """Returns the GPT that this LM generates with. If a device is given, builds a separate GPT on that device."""
        if device is None:
            return self.built_model
        model = self.saved.model(torch.device(device), dtype)
        model_checks.check_logits(model)
        return model

    @cached_property
    def template(self) -> Template:
        """The tokenizer's chat template."""
        if not self.tokenizer.chat_template:
            name = self.saved.origin[0] or "the model"
            raise UserError(f"{name} has no chat template; fine-tune it on conversations first")
        return Template(ready_for_chat(self.tokenizer))

    def chat_prompt(self, said: str | list[Message], system: str | None = None, tools: Tools = None) -> list[int]:
        """Returns the ids that prompt the model's reply to a user's message, or to a list of messages."""
        messages = [{"role": "user", "content": said}] if isinstance(said, str) else said
        if not (messages and all(map(is_message, messages))):
            raise UserError("a conversation is a list of messages, each with a `role` and a `content`")
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        return self.template.prompt_ids(list(messages), tools)

    def complete(self, tokenizer: Tokenizer, prompts: list[list[int]], options: dict[str, Any]) -> list[str]:
        """Checks the sampling options, and returns the text that follows each prompt."""
        sampling = Sampling(**flags.checked(options, "generate()", Sampling))
        check_sampling(sampling)
        if sampling.num_samples != 1:
            raise UserError("there is one sample for each prompt; for several, give a list that repeats the prompt")
        generator = seeded_generator(self.built_model.device, sampling.seed)
        return completions(self.built_model, tokenizer, prompts, sampling, generator)

    def generate(self, prompt: str | list[str] = "", **options: Any) -> Any:
        """Returns the completion of a prompt, or of each prompt in a list. The keywords are sample.py's flags."""
        prompts = [prompt] if isinstance(prompt, str) else prompt
        texts = self.complete(self.tokenizer, [prompt_ids(self.tokenizer, text) for text in prompts], options)
        return texts[0] if isinstance(prompt, str) else texts

    def chat(self, said: Any, system: str | None = None, **options: Any) -> Any:
        """Returns the model's reply. `said` is a user's message as a string, or a conversation as a list of messages.

        Given a list of strings or of conversations, it returns a list of replies.
        """
        is_single = isinstance(said, str) or (bool(said) and isinstance(said[0], dict))
        conversations = [said] if is_single else said
        prompts = [self.chat_prompt(conversation, system) for conversation in conversations]
        replies = self.complete(self.template.tokenizer, prompts, options)
        return replies[0] if is_single else replies

    def save(self, path: str | Path) -> None:
        """Saves the model's current weights as a checkpoint, which all the scripts can load."""
        if Path(path).is_dir():
            raise UserError(f"{path} is a folder; name a file, such as mine.pt")
        weights = meta_model.stored_tensors(self.built_model)
        cpu_model = replace(self.saved, weights=weights).model(torch.device("cpu"))  # in float32, and without any hooks
        metadata = inheritance.inherited(self.saved, self.config, None, is_resumed=True)
        metadata["before_tuning"] = self.before_tuning
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        checkpoint.save(Path(path), cpu_model, self.tokenizer, {}, recipe=self.saved.recipe, **metadata)

    def logprobs(self, text: str | list[str]) -> Any:
        """Returns the log-probability of each token of a text, or a list of such lists for a list of texts.

        The first token is scored as the start of a document.
        """
        if not isinstance(text, str):
            return [self.logprobs(each) for each in text]
        ids = self.tokenizer.encode(text)
        start = prompt_ids(self.tokenizer, "")[-1:]
        return log_probabilities(self.built_model, start + ids, self.tokenizer.vocab_size) if ids else []
