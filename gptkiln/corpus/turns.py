"""Converts a conversation's turns, in any dataset's layout, to the messages that a chat template takes.

A "turn" is one message as the dataset has it, and a "reply" is a message from the assistant. `Fields` looks up a turn's
fields by meaning, using the tables in chat_names.py.

Several functions take a list named `unused`. They append to it a description of anything in the data that they ignore,
so that prepare.py can tell the user.
"""

import json
import re
from typing import Any

from gptkiln.corpus import fields, rendered, tokenizer
from gptkiln.corpus.chat import Message, Tools, Unusable
from gptkiln.corpus.chat_names import (
    CONTENT_PART_FIELDS,
    CONTENT_PART_TYPES,
    MESSAGE_FIELDS,
    RECORD_FIELDS,
    STANDARD_ROLES,
)
from gptkiln.corpus.fields import Fields, as_bool, parse_if_json

# Anthropic's hh-rlhf dataset has each conversation as one string, with these prefixes before the turns.
SPEAKER_PREFIX = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
MAX_DEPTH = 50  # of the nesting in a tool's definition or arguments


def is_turn(value: Any) -> bool:
    """Whether this is an object with the fields of one message."""
    keys = fields.keys_by_meaning(tuple(value) if isinstance(value, dict) else (), MESSAGE_FIELDS)
    return bool(keys["role"] and (keys["content"] or keys["calls"])) or is_certainly_message(value)


def is_certainly_message(value: Any) -> bool:
    """A stricter test than `is_turn`, for detecting a file's format: an email also has a `from` and a `text`."""
    if not isinstance(value, dict):
        return False
    return (
        value.keys() >= {"role", "content"}
        or str(Fields(value, MESSAGE_FIELDS).take("role")).strip().lower() in STANDARD_ROLES
    )


def is_content_part(value: Any) -> bool:
    """Whether this is one part of a message's content, such as {"type": "text", "text": "Hi"} or {"text": "Hi"}."""
    return isinstance(value, dict) and (str(value.get("type")) in CONTENT_PART_TYPES or list(value) == ["text"])


def text_of(value: Any) -> str:
    """Returns a message's content as text. It may be a string, a number, a list of lines, or a list of parts."""
    if isinstance(value, list):
        separator = "\n" if all(isinstance(line, str) for line in value) else ""
        return separator.join(map(text_of, value))
    if isinstance(value, dict):
        part = Fields(value, CONTENT_PART_FIELDS)
        kind = str(part.take("type") or "text")
        if CONTENT_PART_TYPES.get(kind) != "text" or not part.has("content"):
            raise Unusable(f"conversations with content that is not text ({value.get('type', value)!r:.60})")
        return text_of(part.take("content"))
    return "" if fields.is_empty(value) else tokenizer.without_surrogates(str(value)).replace("\r\n", "\n")


def tool_calls_in(value: Any) -> list[dict[str, Any]]:
    """Returns tool calls as templates expect them: in OpenAI's format, but with the arguments as a dict."""
    calls = []
    for call in as_list(parse_if_json(value)):
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Unusable("conversations with a tool call that cannot be read")
        arguments = parse_if_json(
            function.get("arguments") or function.get("parameters") or function.get("input") or {}
        )
        if not isinstance(arguments, dict) or fields.depth_of(arguments) > MAX_DEPTH:
            raise Unusable("conversations with a tool call that cannot be read")
        calls.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
        if call.get("id"):
            calls[-1]["id"] = str(call["id"])
    return calls


def tools_in(value: Any) -> Tools:
    """Returns the definitions of tools in OpenAI's format, or None if there are none."""
    tools = as_list(parse_if_json(value))
    if not all(isinstance(tool, dict) for tool in tools) or fields.depth_of(tools) > MAX_DEPTH:
        raise Unusable("conversations with tools that cannot be read")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def as_list(value: Any) -> list[Any]:
    """Returns a list as it is, None as an empty list, and any other value as a list of one."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def reply_from(turn: Fields, content: Any, unused: list[str]) -> Message:
    """Reads an assistant's message. Its reasoning and tool calls may be fields of the turn, or parts of the content."""
    texts = []
    thoughts = list(as_list(turn.take("thinking")))
    calls = tool_calls_in(turn.take("calls"))
    for value in as_list(content):
        part = Fields(value, CONTENT_PART_FIELDS)
        kind = CONTENT_PART_TYPES.get(str(part.peek("type")))
        if kind == "thinking":
            thoughts.append(part.take("content"))
        elif kind == "call":
            calls += tool_calls_in(part.take("content") or value)
        else:
            texts.append(value)
            unused += [f"a part's {key}" for key in part.unknown()]

    reply: Message = {"role": "assistant", "content": text_of(texts)}
    thinking = text_of(thoughts)
    if thinking:
        reply["reasoning_content"] = thinking
    if calls:
        reply["tool_calls"] = calls
    return reply


def tool_result_from(turn: Fields, content: Any) -> Message:
    """Reads what a tool returned. A result that is not text is converted to JSON."""
    is_text_parts = all(isinstance(part, dict) and part.get("type") == "text" for part in as_list(content))
    if not (is_text_parts or isinstance(content, str)):
        content = json.dumps(content, ensure_ascii=False)
    message = {"role": "tool", "content": text_of(content)}
    for name in ("name", "tool_call_id"):
        value = turn.take(name)
        if value:
            message[name] = str(value)
    return message


def message_from(value: Any, unused: list[str]) -> Message:
    """Converts one turn to a message."""
    if len(value) == 2 and value.get("role") in ("user", "assistant") and isinstance(value.get("content"), str):
        return {"role": value["role"], "content": text_of(value["content"])}  # a fast path for the usual layout

    turn = Fields(value, MESSAGE_FIELDS)
    given_role = turn.take("role")
    role = STANDARD_ROLES.get(str(given_role).strip().lower())
    if role is None:
        raise Unusable(f"conversations with an unknown role ({given_role!r:.40})")
    content = turn.take("content")
    if role == "assistant":
        if isinstance(content, dict) and not is_content_part(content):
            content = fields.as_text_or_json(content)
        message = reply_from(turn, content, unused)
    elif role == "call":
        message = reply_from(turn, {"type": "tool_call", "value": content}, unused)
    elif role == "tool":
        message = tool_result_from(turn, content)
    else:
        message = {"role": role, "content": text_of(content)}

    # A field such as `weight` or `train` can leave a reply out of the loss. Other uses of such a field, like a
    # fractional weight or training on a user's message, are not supported and are reported as unused.
    is_reply = message["role"] == "assistant"
    loss_flags = [as_bool(flag) for flag in turn.take_all("is_target")]
    if is_reply and False in loss_flags:
        message["is_target"] = False
    elif None in loss_flags or (True in loss_flags and not is_reply):
        unused.append("weights, other than 0 or 1 on a reply")
    unused += [f"a message's {key}" for key in turn.unused]
    return message


def is_squad_answer(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return value.keys() >= {"text", "answer_start"} or (list(value) == ["text"] and isinstance(value["text"], list))


def answers_in(value: Any) -> list[str]:
    """Returns the distinct answers in a plain list, or in SQuAD's or TriviaQA's format. Any other value gives []."""
    if isinstance(value, dict) and value.keys() >= {"value", "aliases"}:  # TriviaQA
        value = [value["value"], *as_list(value["aliases"])]
    elif value and all(map(is_squad_answer, as_list(value))):
        value = [text for answer in as_list(value) for text in as_list(answer["text"])] or [""]
    is_plain = isinstance(value, list) and all(isinstance(answer, str | int | float) for answer in value)
    return list(dict.fromkeys(map(str, value))) if is_plain else []


def is_json_reply(value: Any) -> bool:
    """Whether a reply's field holds data for the model to output as JSON, and not messages or content parts."""
    objects = [item for item in as_list(value) if isinstance(item, dict)]
    if not objects or answers_in(value):
        return False
    return not any(is_content_part(item) or (is_turn(item) and is_certainly_message(item)) for item in objects)


def transcript_turns(text: str) -> list[Message]:
    """Reads a conversation that is one string, with "Human:" and "Assistant:" before its turns."""
    pieces = SPEAKER_PREFIX.split(text)  # an empty string, and then each speaker and what they said
    turns = []
    for speaker, content in zip(pieces[1::2], pieces[2::2], strict=True):
        turns.append({"role": STANDARD_ROLES[speaker.lower()], "content": content.strip()})
    return turns


def messages_from(value: Any, role: str, unused: list[str], may_be_transcript: bool = False) -> list[Message]:
    """Reads a field that may be a list of messages, one message, or just the content of a message from `role`."""
    if role == "assistant" and is_json_reply(value):
        return [{"role": role, "content": text_of(fields.as_text_or_json(value))}]
    if any(map(is_turn, as_list(value))):
        return turns_from(value, unused)
    if rendered.is_rendered(value):
        return turns_from(rendered.chatml_turns(value), unused)
    if may_be_transcript and isinstance(value, str) and SPEAKER_PREFIX.match(text_of(value)):
        turns = transcript_turns(text_of(value))
        if role == "user" and not turns[-1]["content"]:  # a prompt ends with "Assistant:"
            turns.pop()
        return turns
    if role == "assistant":
        answers = answers_in(value)
        if len(answers) > 1:
            raise Unusable("records with several answers")
        if answers:
            value = answers[0]
    return [message_from({"role": role, "content": value}, unused)]


def turns_from(value: Any, unused: list[str]) -> list[Message]:
    """Reads a list of turns, or of exchanges. An exchange is [question, reply], or an object with those two fields."""
    messages = []
    for item in as_list(parse_if_json(value)):
        if is_turn(item):
            messages.append(message_from(item, unused))
            continue
        if isinstance(item, list) and len(item) == 2:
            item = {"prompt": item[0], "reply": item[1]}
        exchange = Fields(item, RECORD_FIELDS)
        if not (exchange.has("prompt") and exchange.has("reply")):
            raise Unusable("conversations with a message that lacks a role or content")
        if exchange.peek("system"):
            messages += messages_from(exchange.take("system"), "system", unused)
        messages += messages_from(exchange.take("prompt"), "user", unused)
        messages += messages_from(exchange.take("reply"), "assistant", unused)
        unused += [f"a message's {key}" for key in exchange.unused]
    return messages


def as_context(messages: list[Message]) -> list[Message]:
    """Returns the messages with every reply left out of the loss, so that the replies serve only as context."""
    return [message | {"is_target": False} if message["role"] == "assistant" else message for message in messages]


def with_prefill(messages: list[Message]) -> list[Message]:
    """If a prompt ends with an assistant's message, marks it as a prefill: the first words of the reply to come."""
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        return [*messages[:-1], messages[-1] | {"is_target": False, "is_prefill": True}]
    return messages


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Prepends a system message, unless the messages already start with one."""
    if not system or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": text_of(system)}, *messages]


def as_plain_text(messages: list[Message]) -> str:
    """Joins the messages' contents, for a model that has no chat template."""
    return "\n".join(message["content"] for message in messages)
