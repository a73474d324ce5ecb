"""Reads the turns of a conversation, in any dataset's form, as the messages that a chat template takes."""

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
    keys = fields.keys_by_meaning(tuple(value) if isinstance(value, dict) else (), TURN)
    return bool(keys["role"] and (keys["content"] or keys["calls"])) or is_surely_turn(value)


def is_surely_turn(value: Any) -> bool:
    """Stricter, for deciding what a file holds: an email has a `from` and a `text` too."""
    if not isinstance(value, dict):
        return False
    return value.keys() >= {"role", "content"} or str(Fields(value, TURN).take("role")).strip().lower() in ROLES


def text_of(value: Any) -> str:
    """A text is a string, a number, a list of lines, or a list of parts."""
    if isinstance(value, list):
        return ("\n" if all(isinstance(line, str) for line in value) else "").join(map(text_of, value))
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
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Unusable("conversations with a tool call that cannot be read")
        arguments = parsed(function.get("arguments") or function.get("parameters") or function.get("input") or {})
        if not isinstance(arguments, dict) or fields.depth_of(arguments) > MAX_DEPTH:
            raise Unusable("conversations with a tool call that cannot be read")
        calls.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
        calls[-1] |= {"id": str(call["id"])} if call.get("id") else {}
    return calls


def tools_in(value: Any) -> Tools:
    tools = listed(parsed(value))
    if not all(isinstance(tool, dict) for tool in tools) or fields.depth_of(tools) > MAX_DEPTH:
        raise Unusable("conversations with tools that cannot be read")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def reply_from(turn: Fields, content: Any, unused: list[str]) -> Message:
    """An assistant's thinking and its calls may be fields of its turn, or parts of its content."""
    texts, thoughts, calls = [], listed(turn.take("thinking")), calls_in(turn.take("calls"))
    for value in listed(content):
        part = Fields(value, PART)
        kind = PARTS.get(str(part.peek("type")))
        if kind == "thinking":
            thoughts = [*thoughts, part.take("content")]
        elif kind == "call":
            calls += calls_in(part.take("content") or value)
        else:
            texts.append(value)
            unused += [f"a part's {key}" for key in part.unknown()]
    reply: Message = {"role": "assistant", "content": text_of(texts)}
    if thinking := text_of(thoughts):
        reply["reasoning_content"] = thinking
    return reply | {"tool_calls": calls} if calls else reply


def message_from(value: Any, unused: list[str]) -> Message:
    if len(value) == 2 and value.get("role") in ("user", "assistant") and isinstance(value.get("content"), str):
        return {"role": value["role"], "content": text_of(value["content"])}  # most are so plain, and this is faster
    turn = Fields(value, TURN)
    if (role := ROLES.get(str(named := turn.take("role")).strip().lower())) is None:
        raise Unusable(f"conversations with an unknown role ({named!r:.40})")
    content = turn.take("content")
    if role == "assistant":
        message = reply_from(turn, content, unused)
    elif role == "call":
        message = reply_from(turn, {"type": "tool_call", "value": content}, unused)
    elif role == "tool":
        is_text = all(isinstance(part, dict) and part.get("type") == "text" for part in listed(content))
        content = content if is_text or isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        message = {"role": role, "content": text_of(content)}
        message |= {name: str(found) for name in ("name", "tool_call_id") if (found := turn.take(name))}
    else:
        message = {"role": role, "content": text_of(content)}
    marks = turn.take_all("is_target")
    if message["role"] == "assistant" and False in map(truth_of, marks):
        message["is_target"] = False
    elif any(truth_of(mark) not in (False, message["role"] == "assistant") for mark in marks):
        unused.append("weights, other than 0 or 1 on a reply")
    unused += [f"a message's {key}" for key in turn.left]
    return message


def answers_in(value: Any) -> list[str]:
    """The distinct answers in a list of them, or in SQuAD's or TriviaQA's object. Anything else gives none."""
    if isinstance(value, dict):
        value = (
            [value["value"], *listed(value["aliases"])] if value.keys() >= {"value", "aliases"} else value.get("text")
        )
    is_plain = isinstance(value, list) and all(isinstance(answer, str | int | float) for answer in value)
    return list(dict.fromkeys(map(str, value))) if is_plain else []


def messages_from(value: Any, role: str, unused: list[str], may_be_transcript: bool = False) -> list[Message]:
    """Reads a field that may be a list of messages, one message, or just what `role` says."""
    if any(map(is_turn, listed(value))):
        return turns_from(value, unused)
    if rendered.is_rendered(value):
        return turns_from(rendered.chatml_turns(value), unused)
    if may_be_transcript and isinstance(value, str) and SPEAKER.match(text := text_of(value)):
        pieces = SPEAKER.split(text)  # nothing, and then each speaker and what they said
        spoken = zip(pieces[1::2], pieces[2::2], strict=True)
        turns = [{"role": ROLES[speaker.lower()], "content": said.strip()} for speaker, said in spoken]
        return turns if turns[-1]["content"] or role != "user" else turns[:-1]  # a prompt ends with "Assistant:"
    if role == "assistant":
        if len(answers := answers_in(value)) > 1:
            raise Unusable("records with several answers")
        value = answers[0] if answers else value
    return [message_from({"role": role, "content": value}, unused)]


def turns_from(value: Any, unused: list[str]) -> list[Message]:
    """Reads a list whose items are messages, or exchanges: [question, reply], or an object with the two."""
    messages = []
    for item in listed(parsed(value)):
        if is_turn(item):
            messages.append(message_from(item, unused))
            continue
        is_two = isinstance(item, list) and len(item) == 2
        exchange = Fields({"prompt": item[0], "reply": item[1]} if is_two else item, RECORD)
        if not (exchange.has("prompt") and exchange.has("reply")):
            raise Unusable("conversations with a message that lacks a role or content")
        messages += messages_from(exchange.take("system"), "system", unused) if exchange.peek("system") else []
        messages += messages_from(exchange.take("prompt"), "user", unused)
        messages += messages_from(exchange.take("reply"), "assistant", unused)
        unused += [f"a message's {key}" for key in exchange.left]
    return messages


def as_context(messages: list[Message]) -> list[Message]:
    return [message | {"is_target": False} if message["role"] == "assistant" else message for message in messages]


def as_plain_text(messages: list[Message]) -> str:
    """For a model with no chat template."""
    return "\n".join(message["content"] for message in messages)
