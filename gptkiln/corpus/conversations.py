"""Reads chat datasets: turns each record, whatever its dataset's names for things, into a plain `Conversation`."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from gptkiln.common.messages import say_once
from gptkiln.common.options import Reading
from gptkiln.corpus import choices, fields, rendered, tokenizer
from gptkiln.corpus.chat import Message, Tools, Unusable, thinking_and_answer
from gptkiln.corpus.chat_names import RECORD
from gptkiln.corpus.choices import Choices
from gptkiln.corpus.fields import Fields, Names, parsed, truth_of
from gptkiln.corpus.turns import answers_in, as_context, listed, messages_from, text_of, tools_in, turns_from

MAX_TURNS = 1000  # finding the targets renders a conversation again for each reply
Format = Literal["text", "chat", "preference", "prompts"]


@dataclass
class Conversation:
    messages: list[Message]  # it ends with a reply that is a target
    tools: Tools = None
    rejected: Message | None = None  # for a preference pair: a worse reply, in place of the last
    unused: list[str] = field(default_factory=list)  # the record's other fields
    place: str = ""  # its file and line
    choices: Choices = field(default_factory=dict)  # of a multiple-choice question
    accepted: list[str] = field(default_factory=list)  # for a quiz: the answers that are right besides the last reply
    record: dict[str, Any] | None = None  # for --format prompts, whose last reply is empty: what a reward is given

    @cached_property
    def asks(self) -> str:
        """All but the replies, without letter case or spacing. Records that ask the same belong in one split."""
        said = (message["content"] for message in self.messages if message["role"] != "assistant")
        return " ".join(" ".join(said).casefold().split())

    @property
    def answers(self) -> str:
        return "".join("\n" + message["content"] for message in self.messages if message["role"] == "assistant")

    @property
    def sides(self) -> list[list[Message]]:
        return [self.messages, [*self.messages[:-1], self.rejected]] if self.rejected else [self.messages]

    @property
    def text(self) -> str:
        """All that it holds, for placing it in a split and for training a vocabulary."""
        lines = [json.dumps(self.tools, ensure_ascii=False)] if self.tools else []
        for message in [*self.messages, self.rejected] if self.rejected else self.messages:
            lines += [message["role"], "".join(thinking_and_answer(message))]
            lines += [json.dumps(message["tool_calls"], ensure_ascii=False)] if "tool_calls" in message else []
        return tokenizer.without_surrogates("\n".join(lines) + "\n")


def fields_of(record: Any, names: Names) -> Fields:
    if isinstance(record, list):  # a bare list of messages, as in nanochat
        return Fields({"messages": record}, names)
    if isinstance(record, dict) and isinstance(inner := record.get("input"), dict) and "messages" in inner:
        return Fields({key: record[key] for key in record if key != "input"} | inner, names)  # OpenAI's pairs
    if isinstance(record, dict) and rendered.is_rendered(record.get("text")):
        others = Fields({key: record[key] for key in record if key != "text"}, names)
        return (
            others
            if format_of(others)
            else Fields(others.left | {"messages": rendered.chatml_turns(record["text"])}, names)
        )
    return Fields(record, names)


def format_of(record: Fields) -> Format | None:
    if record.has("chosen") and record.has("rejected"):
        return "preference"
    has_turns = any(isinstance(turn, dict | list) for turn in listed(parsed(record.peek("turns"))))
    has_exchange = record.has("prompt") and (record.has("reply") or record.has("chosen"))
    if not (has_turns or has_exchange):
        return None
    worse = record.peek("rejected")  # beside a whole conversation, it is another last reply, unless it is a yes or no
    return "preference" if worse is not None and truth_of(worse) is None else "chat"


def history_in(record: Fields, unused: list[str], offered: Choices) -> list[Message]:
    """Returns the record's list of turns, or else its prompt with its choices, after any history."""
    if isinstance(turns := parsed(record.peek("turns")), list) and turns:
        record.take("turns")
        return turns_from(turns, unused)
    prompt = messages_from(record.take("prompt"), "user", unused, may_be_transcript=record.has("rejected"))
    if prompt and prompt[-1]["role"] == "user":
        texts = [prompt[-1]["content"], *map(text_of, record.take_all("context"))]
        texts += [choices.as_lines(offered)] if any(map(str.strip, texts)) else []
        prompt[-1]["content"] = "\n\n".join(text for text in texts if text.strip())
    return turns_from(record.take("history"), unused) + as_context(prompt)


def with_reply(history: list[Message], value: Any, unused: list[str], in_pair: bool) -> list[Message]:
    """Puts a reply after its history. In some datasets the reply's field repeats the whole conversation."""
    turns = messages_from(value, "assistant", unused, may_be_transcript=in_pair)
    if not turns:
        raise Unusable("conversations with an empty reply")
    if turns[0]["role"] not in ("system", "user"):
        if in_pair and history and history[-1]["role"] == "assistant":
            raise Unusable("pairs whose prompt already ends with a reply")
        return history + turns
    asked = {message["content"].strip() for message in turns if message["role"] != "assistant"} | {""}
    is_repeated = all(message["content"].strip() in asked for message in history if message["role"] != "assistant")
    return turns if is_repeated else history + turns


def checked(messages: list[Message], unused: list[str]) -> list[Message]:
    """Returns the messages up to the last reply that is a target, unless something is wrong with them."""
    replies = [number for number, message in enumerate(messages) if message["role"] == "assistant" and number > 0]
    targets = [number for number in replies if messages[number].get("is_target", True)]
    if not targets:
        raise Unusable(f"conversations with no reply{' that is marked for training' if replies else ''}")
    if targets[-1] >= MAX_TURNS:
        raise Unusable(f"conversations of more than {MAX_TURNS:,} turns")
    if targets[-1] < len(messages) - 1:
        unused.append("the turns after the last reply")
    for message in (messages := messages[: targets[-1] + 1]):
        if rendered.is_rendered(message["content"]):
            raise Unusable(f"{rendered.BY_ANOTHER_TEMPLATE} (inside a message)")
        if message["role"] == "assistant":
            message["content"] = rendered.without_end_marker(message["content"])
        if message["role"] in ("user", "assistant") and not (message["content"].strip() or "tool_calls" in message):
            raise Unusable(f"conversations with an empty {'question' if message['role'] == 'user' else 'reply'}")
    return messages


def reply_and_others(value: Any, offered: Choices, is_quiz: bool) -> tuple[Any, list[str]]:
    """Returns what a reply's field says, and the other answers that a quiz accepts."""
    if offered and isinstance(value, str | int) and (label := choices.label_of(value, offered)):
        in_full = f"{label}. {offered[label]}"
        is_index = str(value).strip().isdecimal() and str(value).strip() not in (label, offered[label])
        return in_full if is_index else value, [label, offered[label], in_full]
    answers = answers_in(parsed(value)) if is_quiz else []
    if isinstance(value, str) and answers and all(type(item) is not str for item in listed(parsed(value))):
        answers = []  # "[1, 2]" is one answer, whereas "['a', 'b']" is how a table's cell holds a list
    return (answers[0], answers[1:]) if answers else (value, [])


def conversation_in(value: Any, names: Names = RECORD, as_pair: bool = False, is_quiz: bool = False) -> Conversation:
    record, unused = fields_of(value, names), list[str]()
    if fields.is_blank(value):
        raise Unusable("empty records")
    is_pair = (found := format_of(record)) == "preference"
    if not found or (as_pair and not is_pair):
        there = f"it has {', '.join(value):.100}" if isinstance(value, dict) else f"it is {value!r:.40}"
        raise Unusable(f"records that are not {'pairs' if as_pair else 'conversations'} ({there})")
    is_labelled = truth_of(record.peek("is_good")) is not None
    if is_labelled and not truth_of(record.take("is_good")):
        raise Unusable("conversations whose label marks the reply as bad")

    reply = "chosen" if record.has("chosen") else "reply"
    offered = {} if record.peek("turns") else choices.take_choices(record)
    may_be_whole = record.peek("turns") and not (is_pair and reply == "chosen")
    messages = history = history_in(record, unused, offered)
    accepted: list[str] = []
    if may_be_whole and history and history[-1]["role"] == "assistant":  # then a reply's field does not count
        history = as_context(history[:-1])
    elif record.has(reply):
        said, accepted = reply_and_others(record.take(reply), offered, is_quiz)
        messages = with_reply(history, said, unused, is_pair)
    if is_pair or is_labelled:  # the verdict is on the last reply alone
        messages = as_context(messages[:-1]) + messages[-1:]
    system = []
    if record.peek("system") and messages and messages[0]["role"] != "system":
        system = messages_from(record.take("system"), "system", unused)
    conversation = Conversation(checked(system + messages, unused), tools_in(record.take("tools")))
    conversation.choices, conversation.accepted = offered, accepted
    *before, last = conversation.messages
    if as_pair:
        worse = system + with_reply(history, record.take("rejected"), unused, is_pair)
        *also_before, conversation.rejected = checked(worse, unused)
        if as_context(also_before) != before or conversation.rejected == last:
            raise Unusable("pairs that do not differ in their last reply alone")
    elif isinstance(record.peek("thinking"), str) and not thinking_and_answer(last)[0]:
        last["reasoning_content"] = text_of(record.take("thinking"))

    has_recording = record.peek("recordings") and any(re.search("<(audio|video)>", m["content"]) for m in before)
    if record.peek("images") or has_recording:
        raise Unusable(f"conversations about images, sound or video (it has {', '.join(record.left):.100})")
    conversation.unused = [*record.left, *unused]
    return conversation


def prompt_in(value: Any, names: Names, is_chat: bool) -> tuple[list[Message], Tools]:
    """Returns what a record asks: its messages without a last reply, or else its text as a user's message."""
    written = [value, Fields(value, names).peek("prompt"), *fields.values_at(value, "text")]
    if not is_chat and (text := next(filter(rendered.is_rendered, written), None)):  # it is to be continued as it is
        return [{"role": "user", "content": text_of(text)}], None
    record = fields_of(value, names)
    questions = listed(parsed(record.peek("turns")))
    if questions and all(isinstance(question, str) for question in questions):  # as in MT-Bench, which has no replies
        if len(questions) > 1:
            say_once("where a record has several questions and no replies between them, the first is answered")
        messages = [{"role": "user", "content": text_of(questions[0])}]
    elif record.has("turns") or record.has("prompt"):
        messages = history_in(record, [], choices.take_choices(record))
    else:
        texts = (
            [value] if isinstance(value, str) else fields.values_at(value, "text") or fields.values_at(value, "content")
        )
        messages = [{"role": "user", "content": text_of(text)} for text in texts[:1]]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise Unusable("records with no `prompt`, `question`, `messages` or `text`")
    if not messages[-1]["content"].strip():
        raise Unusable("records with an empty prompt")
    if record.peek("system") and messages[0]["role"] != "system":
        messages = messages_from(record.take("system"), "system", []) + messages
    return messages, tools_in(record.take("tools"))


def prompt_with_fields(value: Any, names: Names) -> Conversation:
    """For --format prompts. As in TRL, a reward gets the `prompt` in the record's own form, and its other fields."""
    if fields.is_blank(value):
        raise Unusable("empty records")
    messages, tools = prompt_in(value, names, is_chat=True)
    record = fields_of(value, names)
    key = next((key for key in (*record.keys["turns"], *record.keys["prompt"]) if key in record.left), "text")
    is_text = len(messages) == 1 and not isinstance(parsed(record.left.get(key)), list)
    others = {name: x for name, x in value.items() if name not in (key, "prompt")} if isinstance(value, dict) else {}
    conversation = Conversation([*as_context(messages), {"role": "assistant", "content": ""}], tools)
    conversation.record = {"prompt": messages[0]["content"] if is_text else messages} | others
    with contextlib.suppress(Unusable):  # it need have no reply
        answered = conversation_in(value, names, is_quiz=True)
        conversation.accepted = [answered.messages[-1]["content"], *answered.accepted]
        conversation.choices = answered.choices
    return conversation


def names_for(reading: Reading, as_pair: bool = False) -> Names:
    """A field that the user has named is the whole prompt, or the whole reply."""
    changes: dict[str, tuple[str, ...]] = {}
    if reading.prompt_field:
        changes |= {"prompt": (reading.prompt_field,), "context": (), "turns": ()}
    if reading.reply_field:
        changes |= {"chosen": (), "reply": ()} | {"chosen" if as_pair else "reply": (reading.reply_field,)}
    return RECORD.replaced(changes)
