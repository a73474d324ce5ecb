"""The `LM` that `pretrained.load` returns: a model and its tokenizer, ready to write and to score text."""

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
from gptkiln.weights import checkpoint, inheritance, precision
from gptkiln.weights.checkpoint import Checkpoint
from model import GPT


def automatic_dtype(saved: Checkpoint, device: torch.device) -> torch.dtype:
    """A GPU takes a model that was published in bfloat16 as it is. Any other is float32, if there is room for that."""
    if device.type != "cuda" or not runtime.has_native_bf16(device):
        return torch.float32
    is_large = 4 * sum(weight.numel() for weight in saved.weights.values()) > memory.total_memory(device) * 0.7
    return (
        torch.bfloat16
        if is_large or (saved.dtype == torch.bfloat16 and saved.keeps_tune(saved.dtype))
        else torch.float32
    )


class LM:
    def __init__(self, saved: Checkpoint, device: str | None = None, dtype: str = "float32") -> None:
        """`device` and `dtype` say where and how it runs, as sample.py's flags do."""
        self.saved, self.config, self.tokenizer = saved, saved.config, saved.tokenizer
        self.device, self.dtype = device, dtype
        self.before_tuning = saved.before_tuning or precision.sample_before_tuning(saved.weights)  # for `save`

    @cached_property
    def running(self) -> GPT:
        device = runtime.pick_device(self.device)
        dtype = automatic_dtype(self.saved, device) if self.dtype == "auto" else getattr(torch, self.dtype)
        if not self.saved.keeps_tune(dtype):
            say(f"warning: {dtype} rounds away a part of this model's tune; --dtype float32 keeps all of it")
        model = self.model(device, dtype)
        if dtype != torch.float32:
            fused_ops.centre_head(model, self.saved.weights.get("head.weight", self.saved.weights["embed.weight"]))
        return model

    def model(self, device: torch.device | str | None = None, dtype: torch.dtype = torch.float32) -> GPT:
        """Returns the GPT that writes this LM's text. Given a device, it builds another one there."""
        if device is None:
            return self.running
        model_checks.check_logits(model := self.saved.model(torch.device(device), dtype))
        return model

    @cached_property
    def template(self) -> Template:
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{self.saved.origin[0] or 'the model'} has no chat template; tune it on conversations first"
            )
        return Template(ready_for_chat(self.tokenizer))

    def chat_prompt(self, said: str | list[Message], system: str | None = None, tools: Tools = None) -> list[int]:
        messages = [{"role": "user", "content": said}] if isinstance(said, str) else said
        if not (messages and all(isinstance(x, dict) and "role" in x and "content" in x for x in messages)):
            raise UserError("a conversation is a list of messages, each with a `role` and a `content`")
        first = [{"role": "system", "content": system}] if system and messages[0]["role"] != "system" else []
        return self.template.prompt_ids([*first, *messages], tools)

    def completed(self, tokenizer: Tokenizer, prompts: list[list[int]], options: dict[str, Any]) -> list[str]:
        sampling = Sampling(**flags.checked(options, "generate()", Sampling))
        check_sampling(sampling)
        if sampling.num_samples != 1:
            raise UserError("there is one sample for each prompt; for several, give a list that repeats the prompt")
        generator = seeded_generator(self.running.device, sampling.seed)
        return completions(self.running, tokenizer, prompts, sampling, generator)

    def generate(self, prompt: str | list[str] = "", **options: Any) -> Any:
        """Returns the text that follows a prompt, or each of a list. The keywords are sample.py's flags."""
        prompts = [prompt] if isinstance(prompt, str) else prompt
        texts = self.completed(self.tokenizer, [prompt_ids(self.tokenizer, text) for text in prompts], options)
        return texts[0] if isinstance(prompt, str) else texts

    def chat(self, said: Any, system: str | None = None, **options: Any) -> Any:
        """Returns the reply to a message or to a conversation, or to each in a list of those."""
        is_one = isinstance(said, str) or (bool(said) and isinstance(said[0], dict))
        prompts = [self.chat_prompt(each, system) for each in ([said] if is_one else said)]
        replies = self.completed(self.template.tokenizer, prompts, options)
        return replies[0] if is_one else replies

    def save(self, path: str | Path) -> None:
        """Writes the weights that it generates with, as they are now, as a checkpoint that every command opens."""
        if Path(path).is_dir():
            raise UserError(f"{path} is a folder; name a file, such as mine.pt")
        stored, cpu = meta_model.stored_tensors(self.running), torch.device("cpu")
        plain = replace(self.saved, weights=stored).model(cpu)  # in float32, and without any hook of yours
        more = inheritance.inherited(self.saved, self.config, None, is_resumed=True)
        more["before_tuning"] = self.before_tuning
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        checkpoint.save(Path(path), plain, self.tokenizer, {}, recipe=self.saved.recipe, **more)

    def logprobs(self, text: str | list[str]) -> Any:
        """Returns the natural logarithm of each token's probability, for a text or for each of a list.

        The first token is scored as a document's start.
        """
        if not isinstance(text, str):
            return [self.logprobs(each) for each in text]
        ids = self.tokenizer.encode(text)
        start = prompt_ids(self.tokenizer, "")[-1:]
        return log_probabilities(self.running, start + ids, self.tokenizer.vocab_size) if ids else []
