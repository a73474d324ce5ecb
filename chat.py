"""Chat templates: turns a conversation into token ids, with a mask that marks the assistant's tokens as the targets.

conversations.py uses it to make training examples, and sample.py to make a prompt. The model's own Jinja template is
run in a sandbox, and a model that has none gets SIMPLE_TEMPLATE. The template is stored with the prepared data, so
run prepare.py again after you edit it. A tokenizer's `markers` are its special tokens, by name.
"""

import copy
import json
import re
import sys
from collections.abc import Sized
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import numpy as np

from messages import UserError, first_line
from tokenizer import Pretrained, Tokenizer, from_spec, without_surrogates

START, END = "<|im_start|>", "<|im_end|>"
SIMPLE_TEMPLATE = (  # ChatML, which llama.cpp and Ollama know too
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Inserted into any special token that a message spells out, so that it stays text. No message has this lone surrogate.
ESCAPE = "\ud800"
MAX_SIZE = 2**26  # of any text or list that a template makes
LINES_PER_MESSAGE = 20_000  # that a template may run; real ones take about a hundred
Message = dict[str, str]  # its `role` and its `content`


class Unusable(Exception):
    """A conversation that is skipped. The text says why, as prepare.py's summary counts it."""


class Refused(Exception):
    """The template does not accept this conversation, and says so with `raise_exception`."""


def refuse(reason: str) -> NoReturn:
    raise Refused(reason)


def within_limit(value: Any) -> Any:
    size = len(value) if isinstance(value, str | list | tuple) else value if isinstance(value, int) else 0
    if abs(size) > MAX_SIZE:
        raise OverflowError("it makes a value that is too large")
    return value


class Generation(jinja2.ext.Extension):
    """Accepts transformers' `{% generation %}` tag, and ignores it: the replies are found without its help."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with limits on the size of what a template may build. A template is code from a stranger."""

    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        first, second = (len(x) if isinstance(x, Sized) else x for x in (left, right))
        within_limit(int(first * second if operator == "*" else float(first) ** second))
        return super().call_binop(context, operator, left, right)

    def getattr(self, holder: Any, name: str) -> Any:
        return within_limit(super().getattr(holder, name))

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        for value in (*arguments, *named.values()):
            within_limit(value)
        return super().call(context, function, *arguments, **named)

    def unsafe_undefined(self, holder: Any, name: str) -> NoReturn:
        raise jinja2.sandbox.SecurityError(f"it reaches for Python's {name}")


@cache
def compile_template(source: str) -> jinja2.Template:
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols])
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(source)


def render_template(source: str, messages: list[dict[str, str]], **variables: Any) -> str:
    """Runs a chat template as transformers does, but stops one that runs too long or writes too much."""
    lines_left = LINES_PER_MESSAGE * (5 + len(messages))

    def count_line(frame: Any, event: str, argument: Any) -> Any:
        nonlocal lines_left
        if (lines_left := lines_left - 1) < 0:
            raise TimeoutError("it does not end")
        return count_line

    other_tracer, pieces, size = sys.gettrace(), [], 0
    try:
        template = compile_template(source)
        sys.settrace(lambda frame, *_: count_line if frame.f_code.co_filename == "<template>" else None)
        for piece in template.generate(messages=messages, tools=None, documents=None, **variables):
            pieces.append(piece)
            size = within_limit(size + len(piece))
    except Refused:
        raise
    except Exception as error:  # a template can raise anything
        raise UserError(f"the model's chat template cannot be used: {first_line(error)}") from None
    finally:
        sys.settrace(other_tracer)
    return "".join(pieces)


@dataclass
class Example:
    ids: np.ndarray
    is_target: np.ndarray  # for each id, whether the model learns to write it


def with_markers(tokenizer: Tokenizer, names: list[str]) -> Tokenizer:
    """Returns the tokenizer with these special tokens added after all of its other tokens."""
    spec, missing = copy.deepcopy(tokenizer.spec), [name for name in names if name not in tokenizer.markers]
    added = {name: tokenizer.vocab_size + number for number, name in enumerate(missing)}
    if isinstance(tokenizer, Pretrained):
        flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
        spec["json"]["added_tokens"] += [{"id": i, "content": name} | flags for name, i in added.items()]
    else:
        spec["markers"] = spec.get("markers", {}) | added
    return from_spec(spec, "the chat template")


def ready_for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with a chat template, and with the token that ends a reply among its stop tokens."""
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
    """A tokenizer's chat template, with the methods that make prompts and training examples from it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.special_token_pattern = re.compile(
            "|".join(map(re.escape, sorted(tokenizer.markers, key=len, reverse=True))) or "(?!)"
        )
        # The token that ends a reply is the first special token that the template writes after one.
        trial = [{"role": "user", "content": "A question."}, {"role": "assistant", "content": "THE REPLY."}]
        try:
            _, has_reply, after = self.render(trial).rpartition("THE REPLY.")
        except Unusable as error:
            raise UserError(f"the model's chat template accepts no plain question and reply: {error}") from None
        found = self.special_token_pattern.search(after)
        stop_names = [name for name, i in tokenizer.markers.items() if i in tokenizer.stops]
        if not has_reply or not (found or stop_names):
            raise UserError("the model's chat template shows no reply, or has no token that could end one")
        self.end_marker, self.writes_end = found[0] if found else stop_names[0], bool(found)

    def escaped(self, content: str) -> str:
        return self.special_token_pattern.sub(
            lambda found: found[0][0] + ESCAPE + found[0][1:], without_surrogates(content)
        )

    def render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        messages = [message | {"content": self.escaped(message["content"])} for message in messages]
        variables = self.tokenizer.named_tokens | {"add_generation_prompt": add_generation_prompt}
        try:
            return render_template(self.tokenizer.chat_template or "", messages, **variables)
        except Refused as reason:
            raise Unusable(f"conversations that the template refuses ({str(reason)[:80]})") from None

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns a rendered text's ids, and the characters of each. Only here can text become a special token."""
        if isinstance(self.tokenizer, Pretrained) and ESCAPE not in text:
            encoding = self.tokenizer.with_markers.encode(text, add_special_tokens=False)
            return encoding.ids, encoding.offsets
        ids, ends, done = list[int](), list[int](), 0
        for number, piece in enumerate(re.split(f"({self.special_token_pattern.pattern})", text)):
            if number % 2:
                ids, ends = [*ids, self.tokenizer.markers[piece]], [*ends, done + len(piece)]
            elif piece:
                piece_ids = self.tokenizer.encode(piece.replace(ESCAPE, ""))
                # Counted from the piece's end, since a tokenizer may put a space before its start.
                token_ends = np.cumsum([len(self.tokenizer.tokens[i]) for i in piece_ids])
                char_ends = np.cumsum([0 if char == ESCAPE else len(char.encode()) for char in piece])
                ids += piece_ids
                ends += (done + 1 + np.searchsorted(char_ends, token_ends - token_ends[-1] + char_ends[-1])).tolist()
            done += len(piece)
        return ids, [(min(start, end - 1), end) for start, end in zip([0, *ends], ends, strict=False)]

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """Returns the ids that the model is given when it is to write the next reply."""
        try:
            return self.encode(self.render(messages, add_generation_prompt=True))[0]
        except Unusable as error:
            raise UserError(f"this is one of the {error}") from None

    def examples(self, messages: list[Message]) -> list[Example]:
        """Returns training examples. A reply's targets are what it adds to its prompt, including its end token.

        Usually one example holds all the replies. A reply gets an example of its own if the template renders it
        differently once it is in the history, as Qwen3's does by dropping the thinking.
        """
        spans_by_text: dict[str, list[tuple[int, int]]] = {}
        for number in range(len(messages) - 1, 0, -1):
            if messages[number]["role"] != "assistant":
                continue
            prompt = self.render(messages[:number], add_generation_prompt=True)
            text = self.render(messages[: number + 1])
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
        """Returns the reply at the end of `text`, for a template whose history does not begin as its prompt does.

        Mistral's, for example, puts the system message into the last turn alone. The model must be trained on the
        prompt that it will really get.
        """
        if (found := text.rfind(self.escaped(reply["content"]).strip())) < 0:
            raise Unusable("conversations whose reply cannot be found in what the template makes of them")
        return text[found if prompt[-1:].isspace() else len(text[:found].rstrip()) :]

    def shown(self, example: Example, limit: int = 1200) -> str:
        """Returns an example as text, with each run of targets between [[ and ]]."""
        names, text = {i: name.encode() for name, i in self.tokenizer.markers.items()}, b""
        edges = np.diff(example.is_target, prepend=False, append=False)
        for number, i in enumerate(example.ids.tolist()):
            text += b"[[" * bool(edges[number] and example.is_target[number]) + names.get(i, self.tokenizer.tokens[i])
            text += b"]]" * bool(edges[number + 1] and example.is_target[number])
        shown = re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "?", text.decode(errors="replace"))  # a terminal would obey them
        return shown if len(shown) <= limit else f"{shown[: limit // 2]} ... {shown[-limit // 2 :]}"
