"""Reads the turns of a conversation, in any dataset's form, as the messages that a chat template takes.

The functions here add to a list named `unused` whatever they find in a record and make no use of.
"""

import json
import re
from typing import Any

from gptkiln.corpus import fields, rendered, tokenizer
from gptkiln.corpus.chat import Message, Tools, Unusable
from gptkiln.corpus.chat_names import PART, PARTS, RECORD, ROLES, TURN
from gptkiln.corpus.fields import Fields, parsed, truth_of

SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")  # as in hh-rlhf, where a conversation is one string
MAX_DEPTH = 50  # of the nesting in a tool's definition or arguments


def is_turn(value: Any) -> bool:
    """Whether this is an object with the fields of one message."""
    keys = fields.keys_by_meaning(tuple(value) if isinstance(value, dict) else (), TURN)
    return bool(keys["role"] and (keys["content"] or keys["calls"])) or is_surely_turn(value)


def is_surely_turn(value: Any) -> bool:
    """A stricter test than `is_turn`, for deciding what a file holds: an email has a `from` and a `text` too."""
    if not isinstance(value, dict):
        return False
    return value.keys() >= {"role", "content"} or str(Fields(value, TURN).take("role")).strip().lower() in ROLES


def is_part(value: Any) -> bool:
    """Whether this is one part of a message's content, such as {"type": "text", "text": "Hi"} or {"text": "Hi"}."""
    return isinstance(value, dict) and (str(value.get("type")) in PARTS or list(value) == ["text"])


def text_of(value: Any) -> str:
    """Returns a message's content as text. It may be a string, a number, a list of lines, or a list of parts."""
    if isinstance(value, list):
        separator = "\n" if all(isinstance(line, str) for line in value) else ""
        return separator.join(map(text_of, value))
    if isinstance(value, dict):
        part = Fields(value, PART)
        kind = str(part.take("type") or "text")
        if PARTS.get(kind) != "text" or not part.has("content"):
            raise Unusable(f"conversations with content that is not text ({value.get('type', value)!r:.60})")
        return text_of(part.take("content"))
    return "" if fields.is_empty(value) else tokenizer.without_surrogates(str(value)).replace("\r\n", "\n")


def calls_in(value: Any) -> list[dict[str, Any]]:
    """Returns tool calls as templates expect them: in OpenAI's form, but with their arguments as an object."""
    calls = []
    for call in listed(parsed(value)):
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Unusable("conversations with a tool call that cannot be read")
        arguments = parsed(function.get("arguments") or function.get("parameters") or function.get("input") or {})
        if not isinstance(arguments, dict) or fields.depth_of(arguments) > MAX_DEPTH:
            raise Unusable("conversations with a tool call that cannot be read")
        calls.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
        if call.get("id"):
            calls[-1]["id"] = str(call["id"])
    return calls


def tools_in(value: Any) -> Tools:
    """Returns the definitions of tools in OpenAI's form, or None if there are none."""
    tools = listed(parsed(value))
    if not all(isinstance(tool, dict) for tool in tools) or fields.depth_of(tools) > MAX_DEPTH:
        raise Unusable("conversations with tools that cannot be read")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def listed(value: Any) -> list[Any]:
    """Returns a list as it is, None as an empty list, and any other value as a list of one."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def reply_from(turn: Fields, content: Any, unused: list[str]) -> Message:
    """Reads an assistant's message. Its thinking and its calls may be fields of its turn, or parts of its content."""
    texts = []
    thoughts = list(listed(turn.take("thinking")))
    calls = calls_in(turn.take("calls"))
    for value in listed(content):
        part = Fields(value, PART)
        kind = PARTS.get(str(part.peek("type")))
        if kind == "thinking":
            thoughts.append(part.take("content"))
        elif kind == "call":
            calls += calls_in(part.take("content") or value)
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
    """Reads what a tool returned. A result that is not text is written as JSON."""
    is_text_parts = all(isinstance(part, dict) and part.get("type") == "text" for part in listed(content))
    if not (is_text_parts or isinstance(content, str)):
        content = json.dumps(content, ensure_ascii=False)
    message = {"role": "tool", "content": text_of(content)}
    for name in ("name", "tool_call_id"):
        value = turn.take(name)
        if value:
            message[name] = str(value)
    return message


def message_from(value: Any, unused: list[str]) -> Message:
    """Reads one turn."""
    if len(value) == 2 and value.get("role") in ("user", "assistant") and isinstance(value.get("content"), str):
        return {"role": value["role"], "content": text_of(value["content"])}  # a fast path for the usual form

    turn = Fields(value, TURN)
    given_role = turn.take("role")
    role = ROLES.get(str(given_role).strip().lower())
    if role is None:
        raise Unusable(f"conversations with an unknown role ({given_role!r:.40})")
    content = turn.take("content")
    if role == "assistant":
        if isinstance(content, dict) and not is_part(content):
            content = fields.spelled(content)
        message = reply_from(turn, content, unused)
    elif role == "call":
        message = reply_from(turn, {"type": "tool_call", "value": content}, unused)
    elif role == "tool":
        message = tool_result_from(turn, content)
    else:
        message = {"role": role, "content": text_of(content)}

    # A field such as `weight` or `train` can take a reply out of the loss. We can honour nothing else that it may ask.
    is_reply = message["role"] == "assistant"
    marks = [truth_of(mark) for mark in turn.take_all("is_target")]
    if is_reply and False in marks:
        message["is_target"] = False
    elif None in marks or (True in marks and not is_reply):
        unused.append("weights, other than 0 or 1 on a reply")
    unused += [f"a message's {key}" for key in turn.left]
    return message


def is_squad_answer(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return value.keys() >= {"text", "answer_start"} or (list(value) == ["text"] and isinstance(value["text"], list))


def answers_in(value: Any) -> list[str]:
    """Returns the distinct answers in a list of them, or in SQuAD's or TriviaQA's form. Anything else gives none."""
    if isinstance(value, dict) and value.keys() >= {"value", "aliases"}:  # TriviaQA
        value = [value["value"], *listed(value["aliases"])]
    elif value and all(map(is_squad_answer, listed(value))):
        value = [text for answer in listed(value) for text in listed(answer["text"])] or [""]
    is_plain = isinstance(value, list) and all(isinstance(answer, str | int | float) for answer in value)
    return list(dict.fromkeys(map(str, value))) if is_plain else []


def is_json_reply(value: Any) -> bool:
    """Whether a reply's field holds data for the model to write as JSON: objects that are no messages or parts."""
    objects = [item for item in listed(value) if isinstance(item, dict)]
    if not objects or answers_in(value):
        return False
    return not any(is_part(item) or (is_turn(item) and is_surely_turn(item)) for item in objects)


def transcript_turns(text: str) -> list[Message]:
    """Reads a conversation that is one string, with "Human:" and "Assistant:" before its turns."""
    pieces = SPEAKER.split(text)  # an empty string, and then each speaker and what they said
    turns = []
    for speaker, content in zip(pieces[1::2], pieces[2::2], strict=True):
        turns.append({"role": ROLES[speaker.lower()], "content": content.strip()})
    return turns


def messages_from(value: Any, role: str, unused: list[str], may_be_transcript: bool = False) -> list[Message]:
    """Reads a field that may be a list of messages, one message, or just the content of a message from `role`."""
    if role == "assistant" and is_json_reply(value):
        return [{"role": role, "content": text_of(fields.spelled(value))}]
    if any(map(is_turn, listed(value))):
        return turns_from(value, unused)
    if rendered.is_rendered(value):
        return turns_from(rendered.chatml_turns(value), unused)
    if may_be_transcript and isinstance(value, str) and SPEAKER.match(text_of(value)):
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
    """Reads a list whose items are messages, or exchanges: [question, reply], or an object with the two."""
    messages = []
    for item in listed(parsed(value)):
        if is_turn(item):
            messages.append(message_from(item, unused))
            continue
        if isinstance(item, list) and len(item) == 2:
            item = {"prompt": item[0], "reply": item[1]}
        exchange = Fields(item, RECORD)
        if not (exchange.has("prompt") and exchange.has("reply")):
            raise Unusable("conversations with a message that lacks a role or content")
        if exchange.peek("system"):
            messages += messages_from(exchange.take("system"), "system", unused)
        messages += messages_from(exchange.take("prompt"), "user", unused)
        messages += messages_from(exchange.take("reply"), "assistant", unused)
        unused += [f"a message's {key}" for key in exchange.left]
    return messages


def as_context(messages: list[Message]) -> list[Message]:
    """Returns the messages with none of their replies as a target of the loss."""
    return [message | {"is_target": False} if message["role"] == "assistant" else message for message in messages]


def with_prefill(messages: list[Message]) -> list[Message]:
    """If a prompt ends with words of the assistant's, marks them as the start of the reply, which continues them."""
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        return [*messages[:-1], messages[-1] | {"is_target": False, "is_prefill": True}]
    return messages


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Puts a system message first, unless the messages have their own."""
    if not system or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": text_of(system)}, *messages]


def as_plain_text(messages: list[Message]) -> str:
    """Joins the messages' contents, for a model that has no chat template."""
    return "\n".join(message["content"] for message in messages)
