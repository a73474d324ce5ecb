"""Converts one record of a chat dataset to a `Conversation`, whatever names and layout the dataset uses.

A "record" is one JSON value or one row of a table, and a "reply" is a message from the assistant. A reply is a "target"
if the loss is computed on it. A "quiz" is a file of questions whose generated answers are scored, as by `eval.py
--questions`; a question in a quiz may have several correct answers.

`Fields` looks up a record's fields by meaning, using the tables in chat_names.py. Functions that take a list named
`unused` append to it a description of anything that they ignore, so that prepare.py can tell the user.
"""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from gptkiln.common.messages import say_once
from gptkiln.corpus import choices, fields, rendered, tokenizer
from gptkiln.corpus.chat import Message, Tools, Unusable, thinking_and_answer
from gptkiln.corpus.chat_names import RECORD_FIELDS
from gptkiln.corpus.choices import Choices
from gptkiln.corpus.fields import FieldNames, Fields, as_bool, parse_if_json
from gptkiln.corpus.named_fields import REPLY_KEY
from gptkiln.corpus.turns import (
    answers_in,
    as_context,
    as_list,
    messages_from,
    text_of,
    tools_in,
    turns_from,
    with_prefill,
    with_system,
)

MAX_TURNS = 1000  # a limit is needed because chat.py renders the conversation once for each reply
Format = Literal["text", "chat", "preference", "prompts"]


@dataclass
class Conversation:
    """One record of a chat dataset, converted to the standard layout that the rest of the code uses."""

    messages: list[Message]  # the last message is a reply that is a target
    tools: Tools = None
    rejected: Message | None = None  # for a preference pair: the rejected alternative to the last reply
    unused: list[str] = field(default_factory=list)  # the names of the record's fields that were ignored
    place: str = ""  # the record's file and line, for messages
    choices: Choices = field(default_factory=dict)  # of a multiple-choice question
    accepted: list[str] = field(default_factory=list)  # for a quiz: other correct answers, besides the last reply
    record: dict[str, Any] = field(default_factory=dict)  # the record's original fields, for scoring functions

    # Only for --format prompts
    stored_prompt: str | list[Message] = ""  # as in TRL, a string or a list of messages, whichever the record had
    no_answer: str = ""  # why `accepted` is empty, if it is

    @property
    def has_prefill(self) -> bool:
        """Whether the prompt ends with the first words of the last reply, for the model to continue."""
        return bool(self.messages[-2].get("is_prefill"))

    @cached_property
    def prompt_text(self) -> str:
        """The text of all messages except the replies, with letter case and whitespace normalised.

        Conversations in which this text is equal go into the same split, so that no validation prompt is trained on.
        """
        contents = [message["content"] for message in self.messages if message["role"] != "assistant"]
        return " ".join(" ".join(contents).casefold().split())

    @property
    def answers(self) -> str:
        """All of the replies, as one text."""
        return "".join("\n" + message["content"] for message in self.messages if message["role"] == "assistant")

    @property
    def message_lists(self) -> list[list[Message]]:
        """A list of one conversation, or for a preference pair of two: with the chosen and with the rejected reply."""
        if self.rejected:
            return [self.messages, [*self.messages[:-1], self.rejected]]
        return [self.messages]

    @property
    def text(self) -> str:
        """The whole conversation as plain text, for assigning it to a split and for training a tokenizer."""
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


def fields_of(record: Any, names: FieldNames) -> Fields:
    """Returns a record's fields by meaning. Messages that are nested or already rendered are first unpacked."""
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
            return Fields(record, names)  # the text has no final end token, so it is a prompt
        return Fields(others.unused | {"messages": rendered.chatml_turns(record["text"])}, names)
    return Fields(record, names)


def format_of(record: Fields) -> Format | None:
    """Returns "chat" or "preference" if the record has the fields of that format, and otherwise None."""
    if record.has("chosen") and record.has("rejected"):
        return "preference"
    has_turns = any(isinstance(turn, dict | list) for turn in as_list(parse_if_json(record.peek("turns"))))
    has_exchange = record.has("prompt") and (record.has("reply") or record.has("chosen"))
    if not (has_turns or has_exchange):
        return None
    # A `rejected` field beside a whole conversation is an alternative last reply, unless it is only a boolean.
    rejected = record.peek("rejected")
    return "preference" if rejected is not None and as_bool(rejected) is None else "chat"


def history_in(record: Fields, unused: list[str], answer_choices: Choices) -> list[Message]:
    """Returns the record's list of turns. If it has none, returns its `history`, then its prompt with any choices."""
    turns = parse_if_json(record.peek("turns"))
    if isinstance(turns, list) and turns:
        record.take("turns")
        return turns_from(turns, unused)
    prompt = messages_from(record.take("prompt"), "user", unused, may_be_transcript=record.has("rejected"))
    if prompt and prompt[-1]["role"] == "user":
        texts = [prompt[-1]["content"], *map(text_of, record.take_all("context"))]
        if any(map(str.strip, texts)):  # choices without a question are not a prompt
            texts.append(choices.as_lines(answer_choices))
        prompt[-1]["content"] = "\n\n".join(text for text in texts if text.strip())
    return turns_from(record.take("history"), unused) + as_context(prompt)


def with_reply(history: list[Message], value: Any, unused: list[str], is_preference_pair: bool) -> list[Message]:
    """Returns `history` followed by the reply in `value`. In some datasets, `value` repeats the whole conversation."""
    turns = messages_from(value, "assistant", unused, may_be_transcript=is_preference_pair)
    if not turns:
        raise Unusable("conversations with an empty reply")
    if turns[0]["role"] not in ("system", "user"):
        if is_preference_pair and history and history[-1]["role"] == "assistant":
            raise Unusable("pairs whose prompt already ends with a reply")
        if turns[0]["role"] == "assistant":
            history = with_prefill(history)
        return history + turns

    # The reply's field starts with a prompt of its own. If that prompt repeats the history, the history is dropped.
    prompt_texts = {message["content"].strip() for message in turns if message["role"] != "assistant"} | {""}
    is_repeated = all(
        message["content"].strip() in prompt_texts for message in history if message["role"] != "assistant"
    )
    return turns if is_repeated else history + turns


def check_not_rendered(message: Message) -> None:
    if rendered.is_rendered(message["content"]):
        raise Unusable(f"{rendered.ALREADY_RENDERED_REASON} (inside a message)")


def validated_messages(messages: list[Message], unused: list[str]) -> list[Message]:
    """Returns the messages up to the last reply that is a target. Raises Unusable if they cannot be trained on."""
    reply_indices = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index > 0]
    target_indices = [index for index in reply_indices if messages[index].get("is_target", True)]
    if not target_indices:
        lacking = "reply that is marked for training" if reply_indices else "reply"
        raise Unusable(f"conversations with no {lacking}")
    if target_indices[-1] >= MAX_TURNS:
        raise Unusable(f"conversations of more than {MAX_TURNS:,} turns")
    if target_indices[-1] < len(messages) - 1:
        unused.append("the turns after the last reply")

    messages = messages[: target_indices[-1] + 1]
    for message in messages:
        check_not_rendered(message)
        if message["role"] == "assistant":
            message["content"] = rendered.without_end_marker(message["content"])
        if message["role"] in ("user", "assistant") and not (message["content"].strip() or "tool_calls" in message):
            raise Unusable(f"conversations with an empty {'question' if message['role'] == 'user' else 'reply'}")
    return messages


def reply_and_alternatives(value: Any, answer_choices: Choices, is_quiz: bool) -> tuple[Any, list[str]]:
    """Returns the reply that a field's value gives, and the other answers that a quiz also accepts as correct."""
    label = choices.label_of(value, answer_choices) if answer_choices and isinstance(value, str | int) else None
    if label:
        label_and_text = f"{label}. {answer_choices[label]}"
        answer_text = str(value).strip()
        is_index = answer_text.isdecimal() and answer_text not in (label, answer_choices[label])
        # The prompt shows labels and no indices, so an index is replaced by the choice's label and text.
        reply = label_and_text if is_index else value
        return reply, [label, answer_choices[label], label_and_text]

    answers = answers_in(parse_if_json(value)) if is_quiz else []
    # "['a', 'b']" is how a table's cell holds a list of answers, whereas "[1, 2]" is one answer.
    if isinstance(value, str) and not any(isinstance(item, str) for item in as_list(parse_if_json(value))):
        answers = []
    if answers:
        return answers[0], answers[1:]
    return value, []


def take_system(record: Fields, messages: list[Message], unused: list[str]) -> list[Message]:
    """Returns the record's system field as messages, unless its turns start with a system message of their own."""
    if record.peek("system") and messages and messages[0]["role"] != "system":
        return messages_from(record.take("system"), "system", unused)
    return []


def rejected_reply(chosen_messages: list[Message], rejected_messages: list[Message]) -> Message:
    """Returns a preference pair's rejected reply. The two conversations must differ in their last reply alone."""
    if as_context(rejected_messages[:-1]) != chosen_messages[:-1] or rejected_messages[-1] == chosen_messages[-1]:
        raise Unusable("pairs that do not differ in their last reply alone")
    return rejected_messages[-1]


def check_turns_are_parsed(record: Fields) -> None:
    """Raises Unusable if the field of messages is a string that cannot be parsed, such as a cell with broken JSON."""
    turns = record.peek("turns")
    if isinstance(parse_if_json(turns), str):
        raise Unusable(f"records whose messages are not a list in valid JSON ({turns!r:.40})")


def check_no_media(record: Fields, prompt: list[Message]) -> None:
    """Raises Unusable if the conversation depends on an image, audio or video."""
    mentions_a_recording = any(re.search("<(audio|video)>", message["content"]) for message in prompt)
    if record.peek("images") or (record.peek("recordings") and mentions_a_recording):
        raise Unusable(f"conversations about images, sound or video (it has {', '.join(record.unused):.100})")


def conversation_in(
    value: Any, names: FieldNames = RECORD_FIELDS, as_pair: bool = False, is_quiz: bool = False
) -> Conversation:
    """Reads one record, or raises Unusable. Unless `as_pair`, a preference pair gives only its chosen reply."""
    record = fields_of(value, names)
    if fields.is_blank(value):
        raise Unusable("empty records")
    record_format = format_of(record)
    is_preference_pair = record_format == "preference"
    if not record_format:
        check_turns_are_parsed(record)
    if not record_format or (as_pair and not is_preference_pair):
        description = f"it has {', '.join(value):.100}" if isinstance(value, dict) else f"it is {value!r:.40}"
        raise Unusable(f"records that are not {'pairs' if as_pair else 'conversations'} ({description})")
    has_quality_label = fields.is_boolean(record.peek("is_good"))  # datasets for KTO label each reply as good or bad
    if has_quality_label and not as_bool(record.take("is_good")):
        raise Unusable("conversations whose label marks the reply as bad")

    # Read the prompt, and then the reply, which is either the last of the turns or a field of its own.
    unused: list[str] = []
    accepted: list[str] = []
    reply_field = "chosen" if record.has("chosen") else "reply"
    answer_choices = {} if record.peek("turns") else choices.take_choices(record)
    turns_may_have_reply = record.peek("turns") and not (is_preference_pair and reply_field == "chosen")
    history = history_in(record, unused, answer_choices)
    messages = history
    has_last_reply = bool(turns_may_have_reply and history and history[-1]["role"] == "assistant")
    if has_last_reply and REPLY_KEY in record.keys[reply_field]:  # --reply_field replaces the last reply
        unused.append("the last reply among the messages")
        history = history[:-1]
        has_last_reply = False
    if has_last_reply:
        history = as_context(history[:-1])
    elif record.has(reply_field):
        reply, accepted = reply_and_alternatives(record.take(reply_field), answer_choices, is_quiz)
        messages = with_reply(history, reply, unused, is_preference_pair)
    if is_preference_pair or has_quality_label:  # the preference or the label applies only to the last reply
        messages = as_context(messages[:-1]) + messages[-1:]

    system = take_system(record, messages, unused)
    messages = validated_messages(system + messages, unused)
    conversation = Conversation(messages, tools_in(record.take("tools")), choices=answer_choices, accepted=accepted)
    if as_pair:
        rejected_messages = system + with_reply(history, record.take("rejected"), unused, is_preference_pair)
        conversation.rejected = rejected_reply(messages, validated_messages(rejected_messages, unused))
    elif isinstance(record.peek("thinking"), str) and not thinking_and_answer(messages[-1])[0]:
        messages[-1]["reasoning_content"] = text_of(record.take("thinking"))

    check_no_media(record, messages[:-1])
    conversation.unused = [*fields.non_empty_paths(record.unused), *unused]
    return conversation


def prompt_in(value: Any, names: FieldNames, unused: list[str]) -> tuple[list[Message], Tools]:
    """Returns a record's prompt, as messages, and its tools. Any final reply is dropped."""
    record = fields_of({"prompt": value}, RECORD_FIELDS) if isinstance(value, str) else fields_of(value, names)
    turns = parse_if_json(record.peek("turns"))
    has_turns = isinstance(turns, list) and bool(turns)
    if has_turns and all(isinstance(turn, str) for turn in turns):  # only questions, as in MT-Bench
        if len(turns) > 1:
            say_once("where a record has several questions and no replies between them, the first is answered")
        record.take("turns")
        messages = [{"role": "user", "content": text_of(turns[0])}]
    elif has_turns:
        messages = history_in(record, unused, {})
        while messages and messages[-1]["role"] == "assistant":  # the model is to generate the last reply itself
            messages.pop()
    elif record.has("prompt"):
        messages = with_prefill(history_in(record, unused, choices.take_choices(record)))
    else:
        check_turns_are_parsed(record)
        messages = []

    if all(message["role"] == "assistant" for message in messages):
        raise Unusable("records with no `prompt`, `question`, `messages` or `text`")
    if messages[-1].get("is_prefill") and not messages[-1]["content"]:
        messages.pop()
    if not messages[-1]["content"].strip():
        raise Unusable("records with an empty prompt")
    for message in messages:
        check_not_rendered(message)

    messages = take_system(record, messages, unused) + messages
    tools = tools_in(record.take("tools"))
    unused[:0] = fields.non_empty_paths(record.unused)
    return messages, tools


def prompt_with_answers(value: Any, names: FieldNames, system: str | None) -> Conversation:
    """Reads a record for --format prompts. The last reply is left empty, and any correct answers go in `accepted`."""
    if fields.is_blank(value):
        raise Unusable("empty records")
    unused: list[str] = []
    messages, tools = prompt_in(value, names, unused)
    messages = with_system(messages, system)
    conversation = Conversation([*as_context(messages), {"role": "assistant", "content": ""}], tools, unused=unused)

    record = fields_of(value, names)
    if len(messages) == 1 and not isinstance(parse_if_json(record.peek("turns") or record.peek("prompt")), list):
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
