"""The prompts that GRPO draws replies to: those of `--format prompts`, or conversations without their last reply.

Prepared data has a line of JSON for each example, with these keys. Conversations from before format 5 have no lines.

    record        the record's fields, under their own names. For `--format prompts`, `prompt` is as TRL gives it
    answers       only for `--format prompts`: the answers that are right
    choices       only for `--format prompts`: a multiple-choice question's labels and texts
    has_prefill   only where it is true: the prompt ends with the first words of the reply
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

ROOM_TO_THINK = 256  # tokens. A shorter reply would be cut off before its answer.
HOLE = "\ue000"  # a placeholder for a message's text. It is a private-use character, which no template has.


def last_replies(data: load.Data, split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns where each example starts, and where its last run of targets starts and ends."""
    ends = data.ends[split]
    starts = ends - np.diff(ends, prepend=0)
    edges = np.flatnonzero(np.diff(data.masks[split], prepend=False, append=False))
    reply_starts = edges[::2]
    reply_ends = edges[1::2]
    last = np.searchsorted(reply_starts, ends) - 1
    return starts, reply_starts[last], reply_ends[last]


@dataclass(eq=False)
class Prompt:
    """One prompt, with all that is needed to draw replies to it and to score them."""

    source: "Prompts"
    number: int  # of its example in the split

    def tokens(self, starts: np.ndarray, ends: np.ndarray) -> list[int]:
        """Reads this example's ids, from its entry in `starts` to its entry in `ends`."""
        data = self.source.data
        start = starts[self.number]
        ids = data.splits[self.source.split].read(np.array([start]), ends[self.number] - start)
        return data.check_ids(ids)[0].tolist()

    @cached_property
    def stored(self) -> dict[str, Any]:
        """Its line of the records file."""
        lines = self.source.lines
        return json.loads(lines[self.number]) if lines else {"record": {}}

    @cached_property
    def ids(self) -> list[int]:
        """What the model is given."""
        ids = self.tokens(self.source.starts, self.source.reply_starts)
        if self.source.no_thinking and not self.stored.get("has_prefill"):  # with a prefill, the reply has begun
            ids += self.source.no_thinking
        return ids

    @cached_property
    def answers(self) -> list[str]:
        """Any of these is right."""
        if self.source.data.is_prompts:
            return self.stored["answers"]
        ids = self.tokens(self.source.reply_starts, self.source.reply_ends)
        reply = chat.with_think_markers(self.source.data.tokenizer, ids)
        return [reply.rpartition(chat.END_THINK)[2].strip()]

    @cached_property
    def expected(self) -> Conversation:
        """The answers, in the form in which a quiz has them."""
        reply = {"role": "assistant", "content": self.answers[0]}
        return Conversation([reply], choices=self.stored.get("choices", {}), accepted=self.answers[1:])

    @cached_property
    def record(self) -> str:
        """What a function that scores replies is given, as JSON: the `prompt`, and each field under its own name.

        If the record has no field named `answer`, that is the expected reply.
        """
        record = dict(self.stored["record"])
        if not self.source.data.is_prompts:
            record["prompt"] = self.source.messages_in(self.tokens(self.source.starts, self.source.reply_starts))
        if self.answers:
            record.setdefault("answer", self.answers[0])
        return json.dumps(record)

    def question(self, tokenizer: Tokenizer) -> str:
        """Returns a short form to show. In a conversation, that is the last whole turn."""
        # A special token has no text, so a NUL marks its place.
        text = b"".join(tokenizer.tokens[i] or b"\0" for i in self.ids).decode(errors="replace")
        pieces = [piece.strip() for piece in text.split("\0") if piece.strip()] or [""]
        if not tokenizer.chat_template or len(pieces) == 1:
            return pieces[-1]
        return pieces[-2].removeprefix("user\n")  # the last piece only opens the reply


class Prompts:
    """The prompts of a split that leave room in the context for a reply."""

    def __init__(self, data: load.Data, split: str, context: int = 0, reply_tokens: int = 0) -> None:
        self.data = data
        self.split = "train" if data.splits[split] is data.splits["train"] else split  # if nothing was held out
        self.starts, self.reply_starts, self.reply_ends = last_replies(data, self.split)

        self.no_thinking: list[int] = []  # an empty think block, after which the model answers at once
        if data.tokenizer.chat_template and 0 < reply_tokens < ROOM_TO_THINK and self.template.no_thinking:
            self.no_thinking = self.template.ids_of(self.template.no_thinking).tolist()

        needed = self.reply_starts - self.starts + len(self.no_thinking) + reply_tokens
        self.numbers = np.flatnonzero(needed <= context)
        self.skipped = len(self.starts) - len(self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Prompt:
        return Prompt(self, int(self.numbers[index]))

    @cached_property
    def lines(self) -> list[bytes]:
        """The line of JSON that prepare.py wrote for each example. Older conversations have none."""
        if not shards.has_records(shards.read_meta(self.data.path), self.split):
            return []
        path = self.data.path / shards.records_file(self.split)
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        if len(lines) != len(self.starts):
            raise UserError(f"{path} is missing or damaged; prepare the data again")
        return lines

    @cached_property
    def columns(self) -> list[str]:
        """The names in any prompt's `record`."""
        names = {"prompt": None}  # an ordered set
        for line in self.lines:
            names |= dict.fromkeys(json.loads(line)["record"])
        if self.longest_answer:
            names["answer"] = None
        return list(names)

    @cached_property
    def longest_answer(self) -> int:
        """Its length in tokens, or 0 if there are no answers."""
        if not self.data.is_prompts:
            return int((self.reply_ends - self.reply_starts).max())
        answers = (answer for line in self.lines for answer in json.loads(line)["answers"])
        longest = heapq.nlargest(100, answers, key=len)  # in characters, so that only a few are encoded
        return max((len(self.data.tokenizer.encode(answer)) + 1 for answer in longest), default=0)

    @cached_property
    def template(self) -> chat.Template:
        flags = self.data.origin.get("flags")
        return chat.Template(self.data.tokenizer, flags.get("date") if isinstance(flags, dict) else None)

    def messages_in(self, ids: list[int]) -> list[chat.Message]:
        """Reads a prompt's messages back from its tokens, by trying each sequence of roles that it might have."""
        text = b"".join(self.template.spellings[i] for i in ids).decode(errors="replace")
        for exchanges in range(text.count(self.template.end_marker), -1, -1):
            for system in ([], ["system"]):
                messages = self.messages_with_roles(text, [*system, *["user", "assistant"] * exchanges, "user"])
                if messages and self.template.prompt_ids(messages) == ids:
                    return messages
        command = shards.prepare_command(self.data.origin, format="prompts", out=f"{self.data.path}-prompts")
        raise UserError(f"your function needs the messages, which {self.data.path} has not kept. Run:\n{command}")

    def messages_with_roles(self, text: str, roles: list[str]) -> list[chat.Message] | None:
        """Matches a prompt's text against what the template writes around messages with these roles."""
        try:
            blank = self.template.prompt_text([{"role": role, "content": HOLE} for role in roles])
        except chat.Unusable:
            return None
        pattern = "(.*?)".join(map(re.escape, blank.split(HOLE)))
        found = re.fullmatch(pattern, text, re.DOTALL)
        if not found:
            return None
        return [{"role": role, "content": content} for role, content in zip(roles, found.groups(), strict=False)]
