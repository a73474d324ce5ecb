"""The prompts for which GRPO samples replies: data from `--format prompts`, or conversations without their last reply.

Beside its token ids, a prepared split has a records file, with one line of JSON for each example. Conversations that
were prepared before version 5 of the data format have no such file. Each line has these keys:

    record        the fields of the dataset's original row. For `--format prompts`, `prompt` is in TRL's format
    answers       only for `--format prompts`: the correct answers
    choices       only for `--format prompts`: a multiple-choice question's labels and texts
    has_prefill   present only if true: the prompt ends with the first words of the reply
"""

import heapq
import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from config import UserError
from gptkiln.corpus import chat, load, shards
from gptkiln.corpus.conversations import Conversation
from gptkiln.corpus.tokenizer import Tokenizer

# If replies are limited to fewer tokens than this, reasoning is turned off, because a reply would be cut off before it
# reached its answer.
MIN_TOKENS_FOR_THINKING = 256
CONTENT_PLACEHOLDER = "\ue000"  # a private-use character, which no template contains


def last_replies(data: load.Data, split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns three arrays of token offsets: each example's start, and the start and end of its last reply."""
    ends = data.ends[split]
    starts = ends - np.diff(ends, prepend=0)
    edges = np.flatnonzero(np.diff(data.masks[split], prepend=False, append=False))
    reply_starts = edges[::2]
    reply_ends = edges[1::2]
    last_reply_indices = np.searchsorted(reply_starts, ends) - 1
    return starts, reply_starts[last_reply_indices], reply_ends[last_reply_indices]


@dataclass(eq=False)
class Prompt:
    """One prompt, with all that is needed to sample replies to it and to score those replies."""

    source: "Prompts"
    example_index: int  # within the split

    def read_ids(self, starts: np.ndarray, ends: np.ndarray) -> list[int]:
        """Reads the token ids between two offsets. `starts` and `ends` have an offset for each example of the split."""
        data = self.source.data
        start = starts[self.example_index]
        ids = data.splits[self.source.split].read(np.array([start]), ends[self.example_index] - start)
        return data.check_ids(ids)[0].tolist()

    @cached_property
    def stored(self) -> dict[str, Any]:
        """This example's line of the records file, parsed. The module's docstring lists the keys."""
        lines = self.source.lines
        return json.loads(lines[self.example_index]) if lines else {"record": {}}

    @cached_property
    def ids(self) -> list[int]:
        """The token ids from which the model generates a reply."""
        ids = self.read_ids(self.source.starts, self.source.reply_starts)
        # A prefill has already begun the reply, so no think block can be put before it.
        if self.source.empty_think_ids and not self.stored.get("has_prefill"):
            ids += self.source.empty_think_ids
        return ids

    @cached_property
    def answers(self) -> list[str]:
        """The correct answers. For a conversation, the only answer is its last reply, without any think block."""
        if self.source.data.is_prompts:
            return self.stored["answers"]
        ids = self.read_ids(self.source.reply_starts, self.source.reply_ends)
        reply = chat.with_think_markers(self.source.data.tokenizer, ids)
        return [reply.rpartition(chat.END_THINK)[2].strip()]

    @cached_property
    def expected(self) -> Conversation:
        """The correct answers as a Conversation, which is how `eval.py --questions` represents a question's answers."""
        reply = {"role": "assistant", "content": self.answers[0]}
        return Conversation([reply], choices=self.stored.get("choices", {}), accepted=self.answers[1:])

    @cached_property
    def record(self) -> str:
        """The JSON that a scoring function receives: the `prompt`, and each field of the dataset's original row.

        If the row has no field named `answer`, the first correct answer is added under that name.
        """
        record = dict(self.stored["record"])
        if not self.source.data.is_prompts:
            prompt_ids = self.read_ids(self.source.starts, self.source.reply_starts)
            record["prompt"] = self.source.messages_from_ids(prompt_ids)
        if self.answers:
            record.setdefault("answer", self.answers[0])
        return json.dumps(record)

    def question(self, tokenizer: Tokenizer) -> str:
        """Returns a short version of the prompt for logs. For a conversation, that is the last complete message."""
        # A special token has no text, so a NUL marks its place.
        text = b"".join(tokenizer.tokens[i] or b"\0" for i in self.ids).decode(errors="replace")
        pieces = [piece.strip() for piece in text.split("\0") if piece.strip()] or [""]
        if not tokenizer.chat_template or len(pieces) == 1:
            return pieces[-1]
        return pieces[-2].removeprefix("user\n")  # the last piece is only the header of the assistant's turn


class Prompts:
    """The prompts of a split that leave room for a reply of `reply_tokens` tokens within the context length."""

    def __init__(self, data: load.Data, split: str, context: int = 0, reply_tokens: int = 0) -> None:
        self.data = data
        # If no data was held out for validation, the validation split is the training split itself.
        self.split = "train" if data.splits[split] is data.splits["train"] else split
        self.starts, self.reply_starts, self.reply_ends = last_replies(data, self.split)

        self.empty_think_ids: list[int] = []  # an empty think block, which makes the model answer at once
        if (
            data.tokenizer.chat_template
            and 0 < reply_tokens < MIN_TOKENS_FOR_THINKING
            and self.template.empty_think_block
        ):
            self.empty_think_ids = self.template.ids_of(self.template.empty_think_block).tolist()

        tokens_needed = self.reply_starts - self.starts + len(self.empty_think_ids) + reply_tokens
        self.usable_indices = np.flatnonzero(tokens_needed <= context)
        self.skipped = len(self.starts) - len(self.usable_indices)

    def __len__(self) -> int:
        return len(self.usable_indices)

    def __getitem__(self, index: int) -> Prompt:
        return Prompt(self, int(self.usable_indices[index]))

    @cached_property
    def lines(self) -> list[bytes]:
        """The line of JSON that prepare.py wrote for each example. It is empty if the data has no records file."""
        if not shards.has_records(shards.read_meta(self.data.path), self.split):
            return []
        path = self.data.path / shards.records_file(self.split)
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        if len(lines) != len(self.starts):
            raise UserError(f"{path} is missing or damaged; prepare the data again")
        return lines

    @cached_property
    def columns(self) -> list[str]:
        """The names of all the fields that occur in any prompt's `record`."""
        names = {"prompt": None}  # an ordered set
        for line in self.lines:
            names |= dict.fromkeys(json.loads(line)["record"])
        if self.longest_answer:
            names["answer"] = None
        return list(names)

    @cached_property
    def longest_answer(self) -> int:
        """The length in tokens of the longest correct answer, or 0 if there are no answers."""
        if not self.data.is_prompts:
            return int((self.reply_ends - self.reply_starts).max())
        answers = (answer for line in self.lines for answer in json.loads(line)["answers"])
        longest = heapq.nlargest(100, answers, key=len)  # by characters, so that only a few answers need encoding
        return max((len(self.data.tokenizer.encode(answer)) + 1 for answer in longest), default=0)

    @cached_property
    def template(self) -> chat.Template:
        """The chat template, with the date that it had when the data was prepared."""
        flags = self.data.origin.get("flags")  # the flags that prepare.py was given
        return chat.Template(self.data.tokenizer, flags.get("date") if isinstance(flags, dict) else None)

    def messages_from_ids(self, ids: list[int]) -> list[chat.Message]:
        """Recovers a prompt's messages from its token ids, by trying each sequence of roles that it might have."""
        text = b"".join(self.template.token_texts[i] for i in ids).decode(errors="replace")
        max_exchanges = text.count(self.template.end_marker)  # an exchange is a user's message and its reply
        for exchanges in range(max_exchanges, -1, -1):
            for system in ([], ["system"]):
                messages = self.messages_with_roles(text, [*system, *["user", "assistant"] * exchanges, "user"])
                if messages and self.template.prompt_ids(messages) == ids:
                    return messages
        command = shards.prepare_command(self.data.origin, format="prompts", out=f"{self.data.path}-prompts")
        raise UserError(f"your function needs the messages, which {self.data.path} has not kept. Run:\n{command}")

    def messages_with_roles(self, text: str, roles: list[str]) -> list[chat.Message] | None:
        """Splits a rendered prompt into messages with these roles, or returns None if the text does not fit them."""
        try:
            skeleton = self.template.prompt_text([{"role": role, "content": CONTENT_PLACEHOLDER} for role in roles])
        except chat.Unusable:
            return None
        pattern = "(.*?)".join(map(re.escape, skeleton.split(CONTENT_PLACEHOLDER)))
        match = re.fullmatch(pattern, text, re.DOTALL)
        if not match:
            return None
        return [{"role": role, "content": content} for role, content in zip(roles, match.groups(), strict=False)]
