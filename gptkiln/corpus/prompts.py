"""The prompts for --reward: those of `--format prompts`, or conversations without their last reply."""

import heapq
import json
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from config import UserError
from gptkiln.corpus import chat, load, shards
from gptkiln.corpus.conversations import Conversation
from gptkiln.corpus.tokenizer import Tokenizer

ROOM_TO_THINK = 256  # tokens. A shorter reply would be cut off before its answer.
HOLE = "\ue000"  # stands for a message's text. It is a private-use character, which no template has.


def last_replies(data: load.Data, split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each example starts, and where its last run of targets starts and ends."""
    ends, edges = data.ends[split], np.flatnonzero(np.diff(data.masks[split], prepend=False, append=False))
    last = np.searchsorted(edges[::2], ends) - 1
    return ends - np.diff(ends, prepend=0), edges[::2][last], edges[1::2][last]


@dataclass(eq=False)
class Prompt:
    source: "Prompts"
    number: int  # of its example in the split

    def tokens(self, start: np.ndarray, end: np.ndarray) -> list[int]:
        data, first = self.source.data, start[self.number : self.number + 1]
        return data.check_ids(data.splits[self.source.split].read(first, end[self.number] - first[0]))[0].tolist()

    @cached_property
    def ids(self) -> list[int]:
        return self.tokens(self.source.starts, self.source.reply_starts) + self.source.no_thinking

    @cached_property
    def answers(self) -> list[str]:
        """Any of these is right."""
        if self.source.stored:
            return json.loads(self.source.stored[self.number])["answers"]
        reply = self.source.data.tokenizer.decode(self.tokens(self.source.reply_starts, self.source.reply_ends))
        return [reply.rpartition(chat.END_THINK)[2].strip()]

    @cached_property
    def expected(self) -> Conversation:
        """The answers, in the form in which a quiz has them."""
        choices = json.loads(self.source.stored[self.number])["choices"] if self.source.stored else {}
        return Conversation(
            [{"role": "assistant", "content": self.answers[0]}], choices=choices, accepted=self.answers[1:]
        )

    @cached_property
    def record(self) -> str:
        """What a reward function is given, as JSON: the `prompt`, and the other fields."""
        if self.source.stored:
            return json.dumps(json.loads(self.source.stored[self.number])["record"])
        messages = self.source.messages_in(self.tokens(self.source.starts, self.source.reply_starts))
        return json.dumps({"prompt": messages, "answer": self.answers[0]})

    def question(self, tokenizer: Tokenizer) -> str:
        """For showing. In a conversation, it is the last text between two special tokens that is a whole turn."""
        text = b"".join(tokenizer.tokens[i] or b"\0" for i in self.ids).decode(errors="replace")
        pieces = [piece.strip() for piece in text.split("\0") if piece.strip()] or [""]
        return pieces[-2:][0].removeprefix("user\n") if tokenizer.chat_template else pieces[-1]


class Prompts:
    """Those of a split that leave room in the context for a reply."""

    def __init__(self, data: load.Data, split: str, context: int = 0, reply_tokens: int = 0) -> None:
        split = "train" if data.splits[split] is data.splits["train"] else split
        self.data, self.split = data, split
        self.starts, self.reply_starts, self.reply_ends = last_replies(data, split)
        self.no_thinking = list[int]()  # after a prompt, it has the model answer at once
        if data.tokenizer.chat_template and 0 < reply_tokens < ROOM_TO_THINK and self.template.no_thinking:
            self.no_thinking = self.template.ids_of(self.template.no_thinking).tolist()
        self.numbers = np.flatnonzero(self.reply_starts - self.starts + len(self.no_thinking) + reply_tokens <= context)
        self.skipped = len(self.starts) - len(self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Prompt:
        return Prompt(self, int(self.numbers[index]))

    @cached_property
    def stored(self) -> list[bytes]:
        """The line that prepare.py wrote for each, if they are not conversations."""
        if not self.data.is_prompts:
            return []
        path = self.data.path / shards.records_file(self.split)
        if not path.exists() or len(lines := path.read_bytes().split(b"\n")[:-1]) != len(self.starts):
            raise UserError(f"{path} is missing or damaged; prepare the data again")
        return lines

    @cached_property
    def columns(self) -> list[str]:
        keys = dict.fromkeys(key for line in self.stored for key in json.loads(line)["record"])
        return list(keys) if self.stored else ["prompt", "answer"]

    @cached_property
    def longest_answer(self) -> int:
        """In tokens, or 0 if there are no answers."""
        if not self.stored:
            return int((self.reply_ends - self.reply_starts).max())
        answers = (answer for line in self.stored for answer in json.loads(line)["answers"])
        return max((len(self.data.tokenizer.encode(x)) + 1 for x in heapq.nlargest(100, answers, key=len)), default=0)

    @cached_property
    def template(self) -> chat.Template:
        given = self.data.origin.get("flags")
        return chat.Template(self.data.tokenizer, given.get("date") if isinstance(given, dict) else None)

    def messages_in(self, ids: list[int]) -> list[chat.Message]:
        """Reads a prompt's messages back from its tokens. They are right if the template makes those tokens again."""
        template = self.template
        text = b"".join(template.spellings[i] for i in ids).decode(errors="replace")
        for exchanges in range(text.count(template.end_marker), -1, -1):
            for system in ([], ["system"]):
                roles = [*system, *["user", "assistant"] * exchanges, "user"]
                try:
                    blank = template.render([{"role": role, "content": HOLE} for role in roles], True)
                except chat.Unusable:
                    continue
                if found := re.fullmatch("(.*?)".join(map(re.escape, blank.split(HOLE))), text, re.DOTALL):
                    messages = [{"role": role, "content": x} for role, x in zip(roles, found.groups(), strict=False)]
                    if template.prompt_ids(messages) == ids:
                        return messages
        again = load.prepare_command(self.data.origin, format="prompts", out=f"{self.data.path}-prompts")
        raise UserError(f"a reward function needs the messages, which {self.data.path} has not kept. Run:\n{again}")
