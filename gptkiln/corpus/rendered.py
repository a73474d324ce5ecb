"""Recognises text that a chat template has already rendered.

If such text went through a template a second time, the names of its special tokens would be encoded as ordinary text,
and the model would learn to generate those names character by character.
"""

import re
from typing import Any

from gptkiln.corpus.chat import END, START, Message, Unusable

# How a conversation starts in the common templates: ChatML, Llama 3, Zephyr, Gemma and Mistral.
START_OF_RENDERED_TEXT = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*"
    r"(<\|im_start\|>\w+\r?\n|<\|(start_header_id|system|user)\|>|<start_of_turn>\w+\r?\n|\[INST](?=(?s:.*)\[/INST]))"
)
END_OF_REPLY = re.compile(r"(\s*(<\|(im_end|eot_id|endoftext)\|>|<end_of_turn>))+\s*\Z")
ALREADY_RENDERED_REASON = "conversations that a chat template has already written out"


def is_rendered(value: Any) -> bool:
    """Whether the value is a string that starts as a chat template's output does."""
    return isinstance(value, str) and value[:1] in "<[ \r\n\t" and bool(START_OF_RENDERED_TEXT.match(value))


def without_end_marker(reply: str) -> str:
    """Removes the names of end tokens, such as <|im_end|>, from the end of a reply's text."""
    return END_OF_REPLY.sub("", reply) if reply.rstrip().endswith(">") else reply


def chatml_turns(text: str) -> list[Message]:
    """Parses ChatML text into messages. An empty last message, such as the one that ends a prompt, is dropped."""
    if START not in text:
        raise Unusable(f"{ALREADY_RENDERED_REASON} ({text[:30]!r}; only ChatML can be read back)")
    turns = []
    for turn in text.replace("\r\n", "\n").split(START)[1:]:
        role, _, content = turn.partition("\n")
        turns.append({"role": role.strip(), "content": content.partition(END)[0]})
    return turns if turns[-1]["content"].strip() else turns[:-1]
