"""Recognises a conversation in a record, in the shapes that chat data sets have, and gives it as a list of messages.

records.py reads the records, and chat.py turns the messages into tokens.
"""

import contextlib
import json
from typing import Any

import fields
from messages import UserError
from tokenizer import without_surrogates

Message = dict[str, str]  # its `role` and its `content`
LISTS = ("messages", "conversations", "conversation")
PAIRS = (("instruction", "output"), ("prompt", "completion"), ("prompt", "response"), ("question", "answer"))
FIELDS = [
    *LISTS,
    *dict.fromkeys(name for pair in PAIRS for name in pair),
    "input",
    "context",
    "history",
    "system",
    "tools",
    "images",
]
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
TOOL_ROLES = ("tool", "function", "function_call", "observation", "ipython")
MAX_TURNS = 1000  # finding the targets renders a conversation again for each turn


class Unusable(Exception):
    """A conversation that is skipped. The text says why, as prepare.py's summary counts it."""


def field(record: dict[str, Any], name: str) -> Any:
    """A cell of a CSV file holds a list of messages as JSON."""
    value = next((record[key] for key in fields.matching(record, name)), None)
    if isinstance(value, str) and name in (*LISTS, "history", "tools", "images"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_conversation(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    has_pair = any(all(fields.matching(record, name) for name in pair) for pair in PAIRS)
    return has_pair or any(isinstance(field(record, name), list) for name in LISTS)


def text_of(content: Any, place: str) -> str:
    """A message's content is a string, or a list of parts."""
    if isinstance(content, list):
        between = "\n" if all(isinstance(part, str) for part in content) else ""  # bare strings are lines
        return between.join(text_of(part, place) for part in content)
    if isinstance(content, dict) and content.get("type", "text") == "text" and "text" in content:
        return text_of(content["text"], place)
    if isinstance(content, dict):
        kind = content.get("type", "object")
        raise UserError(f"{place} has content of the type {kind!r:.40}, and gptkiln trains on text alone; remove it")
    return "" if content is None else without_surrogates(str(content)).replace("\r\n", "\n")


def turns_of(record: dict[str, Any], place: str) -> list[Any]:
    if (turns := next((found for name in LISTS if isinstance(found := field(record, name), list)), None)) is not None:
        return turns
    asked, answered = next(pair for pair in PAIRS if all(fields.matching(record, name) for name in pair))
    prompt, reply = field(record, asked), field(record, answered)
    if all(
        isinstance(part, list) and part and isinstance(part[0], dict) and "role" in part[0] for part in (prompt, reply)
    ):
        return prompt + reply
    if isinstance(reply, list) and len(reply) > 1 and answered == "answer":
        raise UserError(f"{place} has several answers; keep the one that the model should give")
    parts = (text_of(field(record, name), place) for name in (asked, "input", "context"))
    prompt, history = "\n\n".join(part for part in parts if part.strip()), field(record, "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"{place} has a history that is not a list of [question, reply] pairs")
    pairs = [*history, [prompt, reply]]
    return [{"role": role, "content": x} for pair in pairs for role, x in zip(("user", "assistant"), pair, strict=True)]


def messages_in(record: Any, place: str) -> list[Message]:
    """The messages up to the assistant's last reply. `place` is the record's file and line, for an error."""
    if not is_conversation(record):
        raise UserError(
            f"{place} is not a conversation.\nA record needs `messages`, `conversations`, `instruction` and `output`, "
            "`prompt` and `completion`, or `question` and `answer`."
        )
    if extra := next((name for name in ("tools", "images") if field(record, name)), None):
        raise UserError(f"{place} has {extra}, and gptkiln trains on text alone; remove those conversations")
    messages = []
    for turn in turns_of(record, place):
        if not isinstance(turn, dict):
            raise UserError(f"{place} has a message that is not an object with a `role` and a `content`")
        role = str(turn.get("role") or turn.get("from")).strip().lower()
        if role in TOOL_ROLES or turn.get("tool_calls") or turn.get("function_call"):
            raise UserError(f"{place} has a tool call, and gptkiln trains on text alone; remove those conversations")
        if role not in ROLES:
            raise Unusable("conversations with an unknown role")
        if ROLES[role] == "assistant" and turn.get("weight") == 0:
            raise Unusable("conversations with a reply of weight 0")
        content = text_of(turn.get("content", turn.get("value")), place)
        if thinking := text_of(turn.get("reasoning_content"), place):
            content = f"<think>\n{thinking.strip()}\n</think>\n\n{content}"
        messages.append({"role": ROLES[role], "content": content})
    if (system := text_of(field(record, "system"), place)) and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})

    replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies or replies == [0]:
        raise Unusable("conversations with no reply")
    if any(not messages[number]["content"].strip() for number in replies):
        raise Unusable("conversations with an empty reply")
    if any(message["role"] == "user" and not message["content"].strip() for message in messages[: replies[-1]]):
        raise Unusable("conversations with an empty question")
    if replies[-1] >= MAX_TURNS:
        raise Unusable(f"conversations of more than {MAX_TURNS:,} turns")
    return messages[: replies[-1] + 1]
