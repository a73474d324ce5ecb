"""Reads chat datasets: turns each record, whatever its dataset's names for things, into a plain `Conversation`."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from gptkiln.common.messages import say_once
from gptkiln.corpus import choices, fields, rendered, tokenizer
from gptkiln.corpus.chat import Message, Tools, Unusable, thinking_and_answer
from gptkiln.corpus.chat_names import RECORD
from gptkiln.corpus.choices import Choices
from gptkiln.corpus.fields import Fields, Names, parsed, truth_of
from gptkiln.corpus.named_fields import REPLY_KEY
from gptkiln.corpus.turns import (
    answers_in,
    as_context,
    listed,
    messages_from,
    text_of,
    tools_in,
    turns_from,
    with_prefill,
    with_system,
)

MAX_TURNS = 1000  # finding the targets renders a conversation again for each reply
Format = Literal["text", "chat", "preference", "prompts"]


@dataclass
class Conversation:
    """One record of a chat dataset, in the one form that the rest of the code knows."""

    messages: list[Message]  # it ends with a reply that is a target
    tools: Tools = None
    rejected: Message | None = None  # for a preference pair: a worse reply, in place of the last
    unused: list[str] = field(default_factory=list)  # the names of the record's other fields
    place: str = ""  # its file and line
    choices: Choices = field(default_factory=dict)  # of a multiple-choice question
    accepted: list[str] = field(default_factory=list)  # for a quiz: the answers that are right besides the last reply
    record: dict[str, Any] = field(default_factory=dict)  # its fields as the file has them; see prompts.py

    # Only for --format prompts
    stored_prompt: str | list[Message] = ""  # as in TRL, it has the record's own form: text, or messages
    no_answer: str = ""  # why `accepted` is empty, if it is

    @property
    def has_prefill(self) -> bool:
        """Whether the prompt has the first words of the last reply."""
        return bool(self.messages[-2].get("is_prefill"))

    @cached_property
    def asks(self) -> str:
        """All but the replies, without letter case or spacing. Records that ask the same belong in one split."""
        contents = [message["content"] for message in self.messages if message["role"] != "assistant"]
        return " ".join(" ".join(contents).casefold().split())

    @property
    def answers(self) -> str:
        """All of the replies, as one text."""
        return "".join("\n" + message["content"] for message in self.messages if message["role"] == "assistant")

    @property
    def sides(self) -> list[list[Message]]:
        """The conversation, and for a preference pair also the one with the rejected reply."""
        if self.rejected:
            return [self.messages, [*self.messages[:-1], self.rejected]]
        return [self.messages]

    @property
    def text(self) -> str:
        """All that it holds, for placing it in a split and for training a vocabulary."""
        lines = [json.dumps(self.tools, ensure_ascii=False)] if self.tools else []
        messages = [*self.messages, self.rejected] if self.rejected else self.messages
        for message in messages:
            lines.append(message["role"])
            lines.append("".join(thinking_and_answer(message)))
            if "tool_calls" in message:
                lines.append(json.dumps(message["tool_calls"], ensure_ascii=False))
        return tokenizer.without_surrogates("\n".join(lines) + "\n")


def without(record: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in keys}


def fields_of(record: Any, names: Names) -> Fields:
    """Returns a record's fields by their meanings, after unwrapping the forms that keep their messages elsewhere."""
    if isinstance(record, list):  # a bare list of messages, as in nanochat
        return Fields({"messages": record}, names)
    if not isinstance(record, dict):
        return Fields(record, names)
    if isinstance(record.get("input"), dict) and "messages" in record["input"]:  # OpenAI's preference pairs
        return Fields(without(record, "input") | record["input"], names)
    if names.table["turns"] and rendered.is_rendered(record.get("text")):
        others = Fields(without(record, "text"), names)
        if format_of(others):  # the text is only a rendering of its other fields
            return others
        if "text" in names.table["prompt"] and not rendered.END_OF_REPLY.search(record["text"]):
            return Fields(record, names)  # it is a prompt, whose last turn is still open
        return Fields(others.left | {"messages": rendered.chatml_turns(record["text"])}, names)
    return Fields(record, names)


def format_of(record: Fields) -> Format | None:
    """Returns "chat" or "preference" if the record has the fields of one, and otherwise None."""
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
    turns = parsed(record.peek("turns"))
    if isinstance(turns, list) and turns:
        record.take("turns")
        return turns_from(turns, unused)
    prompt = messages_from(record.take("prompt"), "user", unused, may_be_transcript=record.has("rejected"))
    if prompt and prompt[-1]["role"] == "user":
        texts = [prompt[-1]["content"], *map(text_of, record.take_all("context"))]
        if any(map(str.strip, texts)):  # choices alone are no question
            texts.append(choices.as_lines(offered))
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
        if turns[0]["role"] == "assistant":
            history = with_prefill(history)
        return history + turns

    # The field starts with a prompt of its own. If that repeats the history, it takes the history's place.
    asked = {message["content"].strip() for message in turns if message["role"] != "assistant"} | {""}
    is_repeated = all(message["content"].strip() in asked for message in history if message["role"] != "assistant")
    return turns if is_repeated else history + turns


def refuse_rendered(message: Message) -> None:
    if rendered.is_rendered(message["content"]):
        raise Unusable(f"{rendered.BY_ANOTHER_TEMPLATE} (inside a message)")


def checked(messages: list[Message], unused: list[str]) -> list[Message]:
    """Returns the messages up to the last reply that is a target, unless something is wrong with them."""
    replies = [number for number, message in enumerate(messages) if message["role"] == "assistant" and number > 0]
    targets = [number for number in replies if messages[number].get("is_target", True)]
    if not targets:
        lacking = "reply that is marked for training" if replies else "reply"
        raise Unusable(f"conversations with no {lacking}")
    if targets[-1] >= MAX_TURNS:
        raise Unusable(f"conversations of more than {MAX_TURNS:,} turns")
    if targets[-1] < len(messages) - 1:
        unused.append("the turns after the last reply")

    messages = messages[: targets[-1] + 1]
    for message in messages:
        refuse_rendered(message)
        if message["role"] == "assistant":
            message["content"] = rendered.without_end_marker(message["content"])
        if message["role"] in ("user", "assistant") and not (message["content"].strip() or "tool_calls" in message):
            raise Unusable(f"conversations with an empty {'question' if message['role'] == 'user' else 'reply'}")
    return messages


def reply_and_others(value: Any, offered: Choices, is_quiz: bool) -> tuple[Any, list[str]]:
    """Returns what a reply's field says, and the other answers that a quiz accepts."""
    label = choices.label_of(value, offered) if offered and isinstance(value, str | int) else None
    if label:
        in_full = f"{label}. {offered[label]}"
        written = str(value).strip()
        is_index = written.isdecimal() and written not in (label, offered[label])
        reply = in_full if is_index else value  # the prompt shows no indices, so a model could not learn one
        return reply, [label, offered[label], in_full]

    answers = answers_in(parsed(value)) if is_quiz else []
    # "['a', 'b']" is how a table's cell holds a list of answers, whereas "[1, 2]" is one answer.
    if isinstance(value, str) and not any(isinstance(item, str) for item in listed(parsed(value))):
        answers = []
    if answers:
        return answers[0], answers[1:]
    return value, []


def take_system(record: Fields, messages: list[Message], unused: list[str]) -> list[Message]:
    """Returns the record's system field as messages, unless its turns start with a system message of their own."""
    if record.peek("system") and messages and messages[0]["role"] != "system":
        return messages_from(record.take("system"), "system", unused)
    return []


def rejected_reply(chosen_side: list[Message], rejected_side: list[Message]) -> Message:
    """Returns the last reply of a pair's worse side, which must differ from the better side in nothing else."""
    if as_context(rejected_side[:-1]) != chosen_side[:-1] or rejected_side[-1] == chosen_side[-1]:
        raise Unusable("pairs that do not differ in their last reply alone")
    return rejected_side[-1]


def refuse_unreadable_turns(record: Fields) -> None:
    """Names the cause where a field of messages is only a string, as a table's cell with broken JSON is."""
    turns = record.peek("turns")
    if isinstance(parsed(turns), str):
        raise Unusable(f"records whose messages are not a list in valid JSON ({turns!r:.40})")


def refuse_media(record: Fields, prompt: list[Message]) -> None:
    mentions_a_recording = any(re.search("<(audio|video)>", message["content"]) for message in prompt)
    if record.peek("images") or (record.peek("recordings") and mentions_a_recording):
        raise Unusable(f"conversations about images, sound or video (it has {', '.join(record.left):.100})")


def conversation_in(value: Any, names: Names = RECORD, as_pair: bool = False, is_quiz: bool = False) -> Conversation:
    """Reads one record, or raises Unusable. Unless `as_pair`, a preference pair gives only its chosen reply."""
    record = fields_of(value, names)
    if fields.is_blank(value):
        raise Unusable("empty records")
    kind = format_of(record)
    is_pair = kind == "preference"
    if not kind:
        refuse_unreadable_turns(record)
    if not kind or (as_pair and not is_pair):
        there = f"it has {', '.join(value):.100}" if isinstance(value, dict) else f"it is {value!r:.40}"
        raise Unusable(f"records that are not {'pairs' if as_pair else 'conversations'} ({there})")
    is_labelled = fields.is_boolean(record.peek("is_good"))  # as in KTO's data
    if is_labelled and not truth_of(record.take("is_good")):
        raise Unusable("conversations whose label marks the reply as bad")

    # The prompt, and then the reply, which is either the last of the turns or a field of its own
    unused: list[str] = []
    accepted: list[str] = []
    reply_field = "chosen" if record.has("chosen") else "reply"
    offered = {} if record.peek("turns") else choices.take_choices(record)
    turns_may_have_reply = record.peek("turns") and not (is_pair and reply_field == "chosen")
    history = history_in(record, unused, offered)
    messages = history
    has_last_reply = bool(turns_may_have_reply and history and history[-1]["role"] == "assistant")
    if has_last_reply and REPLY_KEY in record.keys[reply_field]:  # --reply_field takes its place
        unused.append("the last reply among the messages")
        history = history[:-1]
        has_last_reply = False
    if has_last_reply:
        history = as_context(history[:-1])
    elif record.has(reply_field):
        reply, accepted = reply_and_others(record.take(reply_field), offered, is_quiz)
        messages = with_reply(history, reply, unused, is_pair)
    if is_pair or is_labelled:  # the verdict is on the last reply alone
        messages = as_context(messages[:-1]) + messages[-1:]

    system = take_system(record, messages, unused)
    messages = checked(system + messages, unused)
    conversation = Conversation(messages, tools_in(record.take("tools")), choices=offered, accepted=accepted)
    if as_pair:
        rejected_side = system + with_reply(history, record.take("rejected"), unused, is_pair)
        conversation.rejected = rejected_reply(messages, checked(rejected_side, unused))
    elif isinstance(record.peek("thinking"), str) and not thinking_and_answer(messages[-1])[0]:
        messages[-1]["reasoning_content"] = text_of(record.take("thinking"))

    refuse_media(record, messages[:-1])
    conversation.unused = [*fields.leaf_paths(record.left), *unused]
    return conversation


def prompt_in(value: Any, names: Names, unused: list[str]) -> tuple[list[Message], Tools]:
    """Returns what a record asks: its messages without a last reply, or else its text as a user's message."""
    record = fields_of({"prompt": value}, RECORD) if isinstance(value, str) else fields_of(value, names)
    turns = parsed(record.peek("turns"))
    has_turns = isinstance(turns, list) and bool(turns)
    if has_turns and all(isinstance(turn, str) for turn in turns):  # only questions, as in MT-Bench
        if len(turns) > 1:
            say_once("where a record has several questions and no replies between them, the first is answered")
        record.take("turns")
        messages = [{"role": "user", "content": text_of(turns[0])}]
    elif has_turns:
        messages = history_in(record, unused, {})
        while messages and messages[-1]["role"] == "assistant":  # a conversation's last reply is the one to write
            messages.pop()
    elif record.has("prompt"):
        messages = with_prefill(history_in(record, unused, choices.take_choices(record)))
    else:
        refuse_unreadable_turns(record)
        messages = []

    if all(message["role"] == "assistant" for message in messages):
        raise Unusable("records with no `prompt`, `question`, `messages` or `text`")
    if messages[-1].get("is_prefill") and not messages[-1]["content"]:
        messages.pop()
    if not messages[-1]["content"].strip():
        raise Unusable("records with an empty prompt")
    for message in messages:
        refuse_rendered(message)

    messages = take_system(record, messages, unused) + messages
    tools = tools_in(record.take("tools"))
    unused[:0] = fields.leaf_paths(record.left)
    return messages, tools


def prompt_with_answers(value: Any, names: Names, system: str | None) -> Conversation:
    """Reads a record for --format prompts. Its last reply is left empty, and any right answers are in `accepted`."""
    if fields.is_blank(value):
        raise Unusable("empty records")
    unused: list[str] = []
    messages, tools = prompt_in(value, names, unused)
    messages = with_system(messages, system)
    conversation = Conversation([*as_context(messages), {"role": "assistant", "content": ""}], tools, unused=unused)

    record = fields_of(value, names)
    if len(messages) == 1 and not isinstance(parsed(record.peek("turns") or record.peek("prompt")), list):
        conversation.stored_prompt = messages[0]["content"]
    else:
        conversation.stored_prompt = [without(message, "is_target", "is_prefill") for message in messages]

    if isinstance(value, str):
        conversation.no_answer = "prompts that are only text"
        return conversation
    try:
        answered = conversation_in(value, names, is_quiz=True)
    except Unusable as reason:
        conversation.no_answer = str(reason) if format_of(record) else "records with no answer (--reply_field names it)"
        conversation.unused = [name for name in unused if name != REPLY_KEY]
    else:
        conversation.accepted = [answered.messages[-1]["content"], *answered.accepted]
        conversation.choices = answered.choices
        conversation.unused = answered.unused
    return conversation
