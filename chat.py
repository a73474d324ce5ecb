"""A conversation to token ids, through the model's own chat template, with a mask that marks the assistant's tokens.

prepare.py uses it to make examples, and sample.py to make a prompt. A model with no template gets SIMPLE_TEMPLATE.
"""

import copy
import re
from dataclasses import dataclass

import numpy as np

import sandbox
from conversations import Message, Unusable
from messages import UserError
from tokenizer import Pretrained, Tokenizer, from_spec, without_surrogates

START, END = "<|im_start|>", "<|im_end|>"
SIMPLE_TEMPLATE = (  # ChatML, which llama.cpp and Ollama know too
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Put inside any marker that a message spells, so that it stays text. No message has this half of a UTF-16 pair.
DEFUSER = "\ud800"


@dataclass
class Example:
    ids: np.ndarray
    is_target: np.ndarray  # for each id, whether the model learns to write it


def with_markers(tokenizer: Tokenizer, names: list[str]) -> Tokenizer:
    """The tokenizer with these special tokens, whose ids follow all of its others."""
    spec, missing = copy.deepcopy(tokenizer.spec), [name for name in names if name not in tokenizer.markers]
    added = {name: tokenizer.vocab_size + number for number, name in enumerate(missing)}
    if isinstance(tokenizer, Pretrained):
        flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
        spec["json"]["added_tokens"] += [{"id": i, "content": name} | flags for name, i in added.items()]
    else:
        spec["markers"] = spec.get("markers", {}) | added
    return from_spec(spec, "the chat template")


def ready_for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with a template, and with the marker that ends a reply among its stops."""
    if tokenizer.name == "none":
        raise UserError("conversations need a tokenizer, and that model or data has none")
    spec = dict(tokenizer.spec)
    spec.pop("prefix", None)  # the template says how a conversation starts
    tokenizer = from_spec(spec, "the chat template")
    if not tokenizer.chat_template:
        tokenizer = with_markers(tokenizer, [START, END])
        names = {i: name for name, i in tokenizer.markers.items()}
        named = tokenizer.named_tokens | {"eos_token": END}
        named |= {"bos_token": names[tokenizer.prefix[0]]} if tokenizer.prefix else {}
        template = "{{ bos_token }}" * bool(tokenizer.prefix) + SIMPLE_TEMPLATE
        tokenizer = from_spec(tokenizer.spec | {"chat_template": template, "named_tokens": named}, "the chat template")
    stops = list(dict.fromkeys([*tokenizer.stops, tokenizer.markers[Template(tokenizer).end_marker]]))
    return from_spec(tokenizer.spec | {"stops": stops}, "the chat template")


class Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.marker = re.compile("|".join(map(re.escape, sorted(tokenizer.markers, key=len, reverse=True))) or "(?!)")
        # The marker that ends a reply is the first that the template puts after one.
        trial = [{"role": "user", "content": "A question."}, {"role": "assistant", "content": "THE REPLY."}]
        try:
            _, has_reply, after = self.render(trial).rpartition("THE REPLY.")
        except Unusable as error:
            raise UserError(f"the model's chat template accepts no plain question and reply: {error}") from None
        found = self.marker.search(after)
        stop_names = [name for name, i in tokenizer.markers.items() if i in tokenizer.stops]
        if not has_reply or not (found or stop_names):
            raise UserError("the model's chat template shows no reply, or has no token that could end one")
        self.end_marker, self.writes_end = found[0] if found else stop_names[0], bool(found)

    def defused(self, content: str) -> str:
        return self.marker.sub(lambda found: found[0][0] + DEFUSER + found[0][1:], without_surrogates(content))

    def render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        messages = [message | {"content": self.defused(message["content"])} for message in messages]
        variables = self.tokenizer.named_tokens | {"add_generation_prompt": add_generation_prompt}
        try:
            return sandbox.render(self.tokenizer.chat_template or "", messages, **variables)
        except sandbox.Refused as reason:
            raise Unusable(f"conversations that the template refuses ({str(reason)[:80]})") from None

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of a rendered text, and the characters that each covers. Only here does text become a marker."""
        if isinstance(self.tokenizer, Pretrained) and DEFUSER not in text:
            encoding = self.tokenizer.with_markers.encode(text, add_special_tokens=False)
            return encoding.ids, encoding.offsets
        ids, ends, done = list[int](), list[int](), 0
        for number, piece in enumerate(re.split(f"({self.marker.pattern})", text)):
            if number % 2:
                ids, ends = [*ids, self.tokenizer.markers[piece]], [*ends, done + len(piece)]
            elif piece:
                piece_ids = self.tokenizer.encode(piece.replace(DEFUSER, ""))
                # Counted from the piece's end, since a tokenizer may put a space before its start.
                token_ends = np.cumsum([len(self.tokenizer.tokens[i]) for i in piece_ids])
                char_ends = np.cumsum([0 if char == DEFUSER else len(char.encode()) for char in piece])
                ids += piece_ids
                ends += (done + 1 + np.searchsorted(char_ends, token_ends - token_ends[-1] + char_ends[-1])).tolist()
            done += len(piece)
        return ids, [(min(start, end - 1), end) for start, end in zip([0, *ends], ends, strict=False)]

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """What the model is given when it is to write the next reply."""
        try:
            return self.encode(self.render(messages, add_generation_prompt=True))[0]
        except Unusable as error:
            raise UserError(f"this is one of the {error}") from None

    def examples(self, messages: list[Message]) -> list[Example]:
        """A reply's targets are what its rendering adds to the prompt for it, up to and with its end marker.

        Usually one example holds all the replies. A reply that the template renders otherwise once it is history, as
        Qwen3's drops its thinking, gets an example of its own.
        """
        spans_by_text: dict[str, list[tuple[int, int]]] = {}
        for number in range(len(messages) - 1, 0, -1):
            if messages[number]["role"] != "assistant":
                continue
            prompt, text = (
                self.render(messages[:number], add_generation_prompt=True),
                self.render(messages[: number + 1]),
            )
            text = text if self.writes_end else text.rstrip() + self.end_marker
            if not text.startswith(prompt):
                text = prompt + self.reply_after(prompt, text, messages[number])
            start = len(prompt)
            if (end := text.find(self.end_marker, start)) < 0:
                raise Unusable("conversations whose reply the template does not end")
            end += len(self.end_marker)
            holder = next((longer for longer in spans_by_text if longer.startswith(text[:end])), text)
            spans_by_text.setdefault(holder, []).append((start, end))

        examples = []
        for text, spans in reversed(spans_by_text.items()):
            ids, covered = self.encode(text)
            starts, ends = np.array(covered).T
            is_target = np.any([(ends > start) & (starts < end) for start, end in spans], 0)
            examples.append(Example(np.array(ids), is_target))
        return examples

    def reply_after(self, prompt: str, text: str, reply: Message) -> str:
        """The reply as it stands at the end of `text`, for a template whose history does not begin as its prompt does.

        Mistral's puts the system message into the last turn alone. The model must learn from the prompt it will get.
        """
        if (found := text.rfind(self.defused(reply["content"]).strip())) < 0:
            raise Unusable("conversations whose reply cannot be found in what the template makes of them")
        return text[found if prompt[-1:].isspace() else len(text[:found].rstrip()) :]

    def shown(self, example: Example, limit: int = 1200) -> str:
        """An example as text, with each run of targets between [[ and ]]."""
        names, text = {i: name.encode() for name, i in self.tokenizer.markers.items()}, b""
        edges = np.diff(example.is_target, prepend=False, append=False)
        for number, i in enumerate(example.ids.tolist()):
            text += b"[[" * bool(edges[number] and example.is_target[number]) + names.get(i, self.tokenizer.tokens[i])
            text += b"]]" * bool(edges[number + 1] and example.is_target[number])
        shown = re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "?", text.decode(errors="replace"))  # a terminal would obey them
        return shown if len(shown) <= limit else f"{shown[: limit // 2]} ... {shown[-limit // 2 :]}"
