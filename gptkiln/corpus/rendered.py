"""Recognises text that a chat template has already rendered.

Put through a template again, it would teach a model to spell out the names of special tokens.
"""

import re
from typing import Any

from gptkiln.corpus.chat import END, START, Message, Unusable

# How such a text starts, and how a reply in one ends
START_OF_ANY = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*"
    r"(<\|im_start\|>\w+\r?\n|<\|(start_header_id|system|user)\|>|<start_of_turn>\w+\r?\n|\[INST](?=(?s:.*)\[/INST]))"
)
END_OF_REPLY = re.compile(r"(\s*(<\|(im_end|eot_id|endoftext)\|>|<end_of_turn>))+\s*\Z")
BY_ANOTHER_TEMPLATE = "conversations that a chat template has already written out"


def is_rendered(value: Any) -> bool:
    """Whether this is a text that starts as a chat template's output does."""
    return isinstance(value, str) and value[:1] in "<[ \r\n\t" and bool(START_OF_ANY.match(value))


def without_end_marker(reply: str) -> str:
    """Returns a reply without any end token that is spelled out after it."""
    return END_OF_REPLY.sub("", reply) if reply.rstrip().endswith(">") else reply


def chatml_turns(text: str) -> list[Message]:
    """Reads ChatML back into messages. If it ends by opening a reply, as a prompt does, that opening is dropped."""
    if START not in text:
        raise Unusable(f"{BY_ANOTHER_TEMPLATE} ({text[:30]!r}; only ChatML can be read back)")
    turns = []
    for turn in text.replace("\r\n", "\n").split(START)[1:]:
        role, _, content = turn.partition("\n")
        turns.append({"role": role.strip(), "content": content.partition(END)[0]})
    return turns if turns[-1]["content"].strip() else turns[:-1]
