"""Chat templates: turns a conversation into token ids, with a mask that marks the assistant's tokens as the targets.

A model that has no Jinja template of its own gets SIMPLE_TEMPLATE, which is then stored with the prepared data.
"""

import contextlib
import copy
import re
from array import array
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from config import UserError
from gptkiln.corpus.sandbox import CANNOT_BE_USED, Refused, render_template
from gptkiln.corpus.tokenizer import Pretrained, Tokenizer, from_spec, without_surrogates

START, END = "<|im_start|>", "<|im_end|>"
SIMPLE_TEMPLATE = (  # ChatML, which llama.cpp and Ollama know too
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Inserted into any special token that a message spells out, so that it stays text. No message has this lone surrogate.
ESCAPE = "\ud800"
THINK, END_THINK = "<think>", "</think>"
# A `role` and a `content`. A reply may also have `reasoning_content` and `tool_calls`, as transformers takes them,
# and `is_target`, which is False if the reply is only context.
Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


class Unusable(Exception):
    """A conversation that is skipped. The text says why, as prepare.py's summary counts it, with any detail in ()."""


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
    if "prefix" in tokenizer.spec:  # the template says how a conversation starts
        tokenizer = from_spec({key: x for key, x in tokenizer.spec.items() if key != "prefix"}, "the chat template")
    if not tokenizer.chat_template:
        tokenizer = with_markers(tokenizer, [START, END])
        names = {i: name for name, i in tokenizer.markers.items()}
        named = tokenizer.named_tokens | {"eos_token": END}
        named |= {"bos_token": names[tokenizer.prefix[0]]} if tokenizer.prefix else {}
        template = "{{ bos_token }}" * bool(tokenizer.prefix) + SIMPLE_TEMPLATE
        tokenizer = from_spec(tokenizer.spec | {"chat_template": template, "named_tokens": named}, "the chat template")
    stops = list(dict.fromkeys([*tokenizer.stops, tokenizer.markers[Template(tokenizer).end_marker]]))
    ready = without_healing(tokenizer)
    ready.spec, ready.stops = tokenizer.spec | {"stops": stops}, stops
    return ready


def without_healing(tokenizer: Tokenizer) -> Tokenizer:
    """A chat prompt must have the ids that it has in training, so a space at its end stays where it is."""
    plain = copy.copy(tokenizer)  # building a large vocabulary again would take a second
    plain.heals_prompts = False
    return plain


def with_every_stop(tokenizer: Tokenizer) -> Tokenizer:
    """For exports: a model's own config may lack the token that ends a reply, at which `sample.py --chat` stops."""
    with contextlib.suppress(UserError):  # another program may be able to run a template that we cannot
        return ready_for_chat(tokenizer) if tokenizer.chat_template else tokenizer
    return tokenizer


def thinking_and_answer(reply: Message) -> tuple[str, str]:
    """Returns a reply's think block, which may be empty, and the rest of its text."""
    if thought := reply.get("reasoning_content"):
        return f"{THINK}\n{thought.strip()}\n{END_THINK}\n\n", reply["content"]
    _, has_thinking, answer = reply["content"].rpartition(END_THINK)
    answer = answer.lstrip() if has_thinking else answer
    return reply["content"].removesuffix(answer), answer


def with_thinking_as_text(message: Message) -> Message:
    others = {key: value for key, value in message.items() if key != "reasoning_content"}
    return others | {"content": "".join(thinking_and_answer(message))}


def any_of(names: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


class Template:
    """A tokenizer's chat template, with the methods that make prompts and training examples from it."""

    def __init__(self, tokenizer: Tokenizer, date: str | None = None) -> None:
        self.tokenizer, self.date = tokenizer, date  # which a template may write; by default, today's
        self.special_token_pattern = any_of(list(tokenizer.markers))
        self.escaped_pattern = any_of([name for name in tokenizer.markers if name not in (THINK, END_THINK)])
        self.known_turns: dict[str, array] = {}  # the ids of each turn that was encoded lately
        self.left_out: set[str] = set()  # what conversations had, and the template had no place for
        # The token that ends a reply is the first special token that the template writes after one.
        trial = [{"role": "user", "content": "A question."}, {"role": "assistant", "content": "THE REPLY."}]
        try:
            _, has_reply, after = self.render(trial).rpartition("THE REPLY.")
        except Unusable as error:
            raise UserError(CANNOT_BE_USED.format(f"a plain question and reply is one of the {error}")) from None
        found = self.special_token_pattern.search(after)
        stop_names = [name for name, i in tokenizer.markers.items() if i in tokenizer.stops]
        if not has_reply or not (found or stop_names):
            raise UserError(CANNOT_BE_USED.format("it shows no reply, or has no token that could end one"))
        self.end_marker, self.writes_end = found[0] if found else stop_names[0], bool(found)

    def __getstate__(self) -> tuple[dict[str, Any], str | None]:
        return self.tokenizer.spec, self.date

    def __setstate__(self, state: tuple[dict[str, Any], str | None]) -> None:
        """A worker process builds its own copy, and its tokenizer's tables with it."""
        Template.__init__(self, from_spec(state[0], "the chat template"), state[1])
        self.ids_of(self.end_marker)

    @cached_property
    def has_tools(self) -> bool:
        """Whether the template shows a tool's definition, a call and its result. Most ignore them without a word."""
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "f", "description": "THE TOOL", "parameters": schema}}
        call = {"type": "function", "function": {"name": "f", "arguments": {"x": "THE CALL"}}, "id": "123456789"}
        trial: list[Message] = [
            {"role": "user", "content": "A question."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "THE RESULT", "name": "f", "tool_call_id": call["id"]},
        ]
        with contextlib.suppress(Unusable):
            text = self.render(trial, add_generation_prompt=True, tools=[tool])
            return all(part in text for part in ("THE TOOL", "THE CALL", "THE RESULT"))
        return False

    @cached_property
    def takes_thinking_as_text(self) -> bool:
        """Whether the template ignores `reasoning_content`, but shows a think block that is a part of the content."""
        question = {"role": "user", "content": "A question."}
        reply = {"role": "assistant", "content": "A reply.", "reasoning_content": "THE THOUGHT"}
        as_field, as_text = (self.render([question, form]) for form in (reply, with_thinking_as_text(reply)))
        return "THE THOUGHT" in as_text and "THE THOUGHT" not in as_field

    @cached_property
    def no_thinking(self) -> str:
        """The empty think block that a plain reply begins with, if it does. After it, the model answers at once."""
        asked, reply = [{"role": "user", "content": "A question."}], {"role": "assistant", "content": "THE REPLY."}
        opening = self.written_after(self.render(asked, True), asked, reply, None).partition("THE REPLY.")[0]
        return opening if END_THINK in opening else ""

    def escaped(self, content: Any) -> Any:
        """Returns a text, or any JSON value, in which no special token's name will become that token."""
        if isinstance(content, str):
            return self.escaped_pattern.sub(lambda name: name[0][0] + ESCAPE + name[0][1:], without_surrogates(content))
        if isinstance(content, dict):
            return {self.escaped(key): self.escaped(value) for key, value in content.items()}
        return [self.escaped(item) for item in content] if isinstance(content, list) else content

    def render(self, messages: list[Message], add_generation_prompt: bool = False, tools: Tools = None) -> str:
        return self.render_escaped(self.escaped(messages), self.escaped(tools), add_generation_prompt)

    def render_escaped(self, messages: list[Message], tools: Tools, add_generation_prompt: bool = False) -> str:
        variables = self.tokenizer.named_tokens | {"add_generation_prompt": add_generation_prompt, "tools": tools}
        try:
            return render_template(self.tokenizer.chat_template or "", messages, self.date, **variables)
        except Refused as reason:
            raise Unusable(f"conversations that the template refuses ({str(reason)[:80]})") from None

    def ids_of(self, text: str) -> array:
        """Returns a rendered text's ids. Only here can text become a special token."""
        if isinstance(self.tokenizer, Pretrained) and ESCAPE not in text:
            return self.tokenizer.encode_by_word(text)
        ids = list[int]()
        for number, piece in enumerate(re.split(f"({self.special_token_pattern.pattern})", text)):
            ids += [self.tokenizer.markers[piece]] if number % 2 else self.tokenizer.encode(piece.replace(ESCAPE, ""))
        return array("I", ids)

    def ids_by_turn(self, text: str) -> array:
        """Gives what `ids_of` does, but encodes a turn only once, however many prompts it is part of."""
        ids, turns = array("I"), text.split(self.end_marker)
        for number, turn in enumerate(turns):
            # A turn is encoded between its two markers, since a marker may swallow the spaces beside it.
            turn = self.end_marker * (number > 0) + turn + self.end_marker * (number < len(turns) - 1)
            if turn not in self.known_turns:
                self.known_turns[turn] = self.ids_of(turn)
            ids += self.known_turns[turn][1:] if number else self.known_turns[turn]
        return ids

    def prompt_ids(self, messages: list[Message], tools: Tools = None, may_think: bool = True) -> list[int]:
        """Returns the ids that the model is given when it is to write the next reply."""
        try:
            prompt = self.render(messages, add_generation_prompt=True, tools=tools)
            return self.ids_of(prompt if may_think else prompt + self.no_thinking).tolist()
        except Unusable as error:
            raise UserError(f"this is one of the {error}") from None

    def examples(self, messages: list[Message], tools: Tools = None) -> list[Example]:
        """Returns training examples. A reply's targets are what it adds to its prompt, including its end token.

        Usually one example holds all the replies. A reply gets an example of its own if its ids are different once it
        is in the history, as when Qwen3's template drops its thinking.
        """
        if (tools or any(m["role"] == "tool" or m.get("tool_calls") for m in messages)) and not self.has_tools:
            raise Unusable("conversations with tools, which the model's template does not show")
        if any("reasoning_content" in message for message in messages) and self.takes_thinking_as_text:
            messages = [with_thinking_as_text(message) for message in messages]
        messages, tools = self.escaped(messages), self.escaped(tools)
        examples, longer = list[Example](), array("I")
        for number in range(len(messages) - 1, 0, -1):
            if messages[number]["role"] != "assistant" or not messages[number].get("is_target", True):
                continue
            prompt = self.render_escaped(messages[:number], tools, add_generation_prompt=True)
            reply = self.written_after(prompt, messages[:number], messages[number], tools)
            if messages[0]["role"] == "system" and messages[0]["content"].strip() not in prompt:
                self.left_out.add("a system message")
            prompt_ids, ids = self.ids_by_turn(prompt), self.ids_by_turn(prompt + reply)
            start = len(prompt_ids)
            if ids[:start] != prompt_ids:  # a token spans the two, which cannot happen when the model writes
                # The NUL takes the space that some tokenizers put before a text.
                ids = prompt_ids + self.ids_of("\0" + reply)[len(self.ids_of("\0")) :]
            try:
                end = ids.index(self.tokenizer.markers[self.end_marker], start) + 1
            except ValueError:
                raise Unusable("conversations whose reply the template does not end") from None
            if longer[:end] != ids[:end]:
                longer = ids
                examples.append(Example(np.array(ids), np.zeros(len(ids), bool)))
            examples[-1].is_target[start:end] = True
        return examples[::-1]

    def written_after(self, prompt: str, history: list[Message], reply: Message, tools: Tools) -> str:
        """Returns what the model must write after this prompt. Thinking that the template strips is put back."""

        def ending_with(last: Message) -> str:
            text = self.render_escaped([*history, last], tools)
            return text if self.writes_end else text.rstrip() + self.end_marker

        def reply_in(text: str, after: str) -> str:
            """For a text that does not begin as its prompt does: Mistral's moves the system message, for example."""
            head = ending_with({"role": "assistant", "content": "THE REPLY."}).rpartition("THE REPLY.")[0]
            if not (head and text.startswith(head.rstrip())):
                raise Unusable("conversations whose reply cannot be found in what the template makes of them")
            has_space = after[-1:].isspace() and text.startswith(head)  # which the reply then need not repeat
            return text.removeprefix(head if has_space else head.rstrip())

        def has_thought(written: str) -> bool:
            return thought in (written.rpartition(answer.strip())[0] if answer.strip() else written)

        block, answer = thinking_and_answer(reply)
        inside = block.lstrip().removeprefix(THINK).lstrip("\n")  # the block without its opening tag
        thought = inside.rstrip().removesuffix(END_THINK).strip()
        plain = {key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": answer}
        if prompt.rstrip().endswith(THINK):  # the template opens the block, so the model must always close it
            text = ending_with(reply)
            if text.startswith(prompt) and END_THINK in text[len(prompt) :] and has_thought(text[len(prompt) :]):
                return text[len(prompt) :]
            return (inside if thought else f"\n{END_THINK}\n\n") + reply_in(ending_with(plain), "\n")

        can_think = not prompt.rstrip().endswith(END_THINK)  # some close an empty block, to turn thinking off
        text = ending_with(reply if can_think else plain)
        written = text[len(prompt) :] if text.startswith(prompt) else reply_in(text, prompt)
        if not has_thought(written):
            if can_think and not reply.get("tool_calls"):
                return block + reply_in(ending_with(plain), "\n")
            self.left_out.add("a reply's thinking")
        if reply.get("tool_calls") and answer.strip() not in written:
            self.left_out.add("the text beside a tool call")
        return written

    def examples_of_all(self, job: list[tuple[list[list[Message]], Tools]]) -> tuple[list[Any], set[str]]:
        """A worker's job. An item is a conversation, or a pair's two, and gives its examples or why it is Unusable."""
        results: list[list[Example] | Unusable] = []
        self.known_turns.clear()
        for sides, tools in job:
            try:
                results.append([example for messages in sides for example in self.examples(messages, tools)])
            except Unusable as reason:
                results.append(reason)
        return results, self.left_out

    @cached_property
    def spellings(self) -> list[bytes]:
        names = {i: name.encode() for name, i in self.tokenizer.markers.items()}
        return [names.get(i, token) for i, token in enumerate(self.tokenizer.tokens)]

    def shown(self, example: Example, limit: int = 1200) -> str:
        """Returns an example as text, with each run of targets between [[ and ]]."""
        runs = np.split(example.ids, np.flatnonzero(np.diff(example.is_target, prepend=False, append=False)))
        texts = [b"".join(self.spellings[i] for i in run.tolist()).decode(errors="replace") for run in runs]
        shown = "".join(f"[[{text}]]" if number % 2 else text for number, text in enumerate(texts))
        shown = re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "?", shown)  # a terminal would obey them
        return shown if len(shown) <= limit else f"{shown[: limit // 2]} ... {shown[-limit // 2 :]}"
