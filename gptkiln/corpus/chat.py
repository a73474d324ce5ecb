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

START = "<|im_start|>"
END = "<|im_end|>"
SIMPLE_TEMPLATE = (  # ChatML, which llama.cpp and Ollama know too
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Inserted into any special token that a message spells out, so that it stays text. No message has this lone surrogate.
ESCAPE = "\ud800"
THINK = "<think>"
END_THINK = "</think>"
# To learn how a template behaves, we render these and look for them in what it writes.
PROBE_QUESTION = {"role": "user", "content": "A question."}
PROBE_TEXT = "THE REPLY."
PROBE_REPLY = {"role": "assistant", "content": PROBE_TEXT}

# A message has a `role` and a `content`. A reply may also have `reasoning_content` and `tool_calls`, as transformers
# takes them, and `is_target`, which is False if the reply is only context. An assistant's message with `is_prefill` is
# the end of a prompt: it has the reply's first words, and the model continues them.
Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


class Unusable(Exception):
    """A conversation that is skipped. The text says why, as prepare.py's summary counts it, with any detail in ()."""


@dataclass
class Example:
    """One training sequence."""

    ids: np.ndarray
    is_target: np.ndarray  # for each id, whether the model learns to write it


def with_markers(tokenizer: Tokenizer, names: list[str]) -> Tokenizer:
    """Returns the tokenizer with these special tokens added after all of its other tokens."""
    spec = copy.deepcopy(tokenizer.spec)
    missing = [name for name in names if name not in tokenizer.markers]
    added = {name: tokenizer.vocab_size + number for number, name in enumerate(missing)}
    if isinstance(tokenizer, Pretrained):
        flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
        spec["json"]["added_tokens"] += [{"id": i, "content": name} | flags for name, i in added.items()]
    else:
        spec["markers"] = spec.get("markers", {}) | added
    return from_spec(spec, "the chat template")


def with_simple_template(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with ChatML as its template, and with ChatML's two special tokens."""
    tokenizer = with_markers(tokenizer, [START, END])
    named_tokens = tokenizer.named_tokens | {"eos_token": END}
    template = SIMPLE_TEMPLATE
    if tokenizer.prefix:
        names = {i: name for name, i in tokenizer.markers.items()}
        named_tokens["bos_token"] = names[tokenizer.prefix[0]]
        template = "{{ bos_token }}" + template
    return from_spec(tokenizer.spec | {"chat_template": template, "named_tokens": named_tokens}, "the chat template")


def ready_for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with a chat template, and with the token that ends a reply among its stop tokens."""
    if tokenizer.name == "none":
        raise UserError("conversations need a tokenizer, and that model or data has none")
    if "prefix" in tokenizer.spec:  # the template says how a conversation starts
        spec = {key: value for key, value in tokenizer.spec.items() if key != "prefix"}
        tokenizer = from_spec(spec, "the chat template")
    if not tokenizer.chat_template:
        tokenizer = with_simple_template(tokenizer)

    end_of_reply = tokenizer.markers[Template(tokenizer).end_marker]
    ready = without_healing(tokenizer)
    ready.stops = list(dict.fromkeys([*tokenizer.stops, end_of_reply]))
    ready.spec = tokenizer.spec | {"stops": ready.stops}
    return ready


def without_healing(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with token healing off, since a chat prompt must have the ids that it had in training."""
    plain = copy.copy(tokenizer)  # building a large vocabulary again would take a second
    plain.heals_prompts = False
    return plain


def with_every_stop(tokenizer: Tokenizer) -> Tokenizer:
    """Adds the token that ends a reply to the stop tokens, for an export. A model's own config may lack it."""
    with contextlib.suppress(UserError):  # another program may be able to run a template that we cannot
        return ready_for_chat(tokenizer) if tokenizer.chat_template else tokenizer
    return tokenizer


def thinking_and_answer(reply: Message) -> tuple[str, str]:
    """Returns a reply's think block, which may be empty, and the rest of its text."""
    thought = reply.get("reasoning_content")
    if thought:
        return f"{THINK}\n{thought.strip()}\n{END_THINK}\n\n", reply["content"]
    _, has_thinking, answer = reply["content"].rpartition(END_THINK)
    if has_thinking:
        answer = answer.lstrip()
    return reply["content"].removesuffix(answer), answer


def with_think_markers(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Decodes ids. Special tokens have no text, except that <think> and </think> are written out."""
    markers = {tokenizer.markers[name]: name.encode() for name in (THINK, END_THINK) if name in tokenizer.markers}
    return b"".join(markers.get(i) or tokenizer.tokens[i] for i in ids).decode(errors="replace")


def with_thinking_as_text(message: Message) -> Message:
    """Returns the message with its `reasoning_content` moved into its content, as a think block."""
    others = {key: value for key, value in message.items() if key != "reasoning_content"}
    return others | {"content": "".join(thinking_and_answer(message))}


def with_prefills_joined(messages: list[Message]) -> list[Message]:
    """Makes one message of each prefill and the reply that continues it. Its `prefill` says which words were given."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].get("is_prefill"):
            prefill = joined.pop()["content"]
            message = message | {"content": prefill + message["content"], "prefill": prefill}
        joined.append(message)
    return joined


def any_of(names: list[str]) -> re.Pattern[str]:
    """Returns a pattern for the longest of these names at each place. With no names, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


class Template:
    """A tokenizer's chat template, with the methods that make prompts and training examples from it."""

    def __init__(self, tokenizer: Tokenizer, date: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.date = date  # for a template that writes the date; by default, today's
        self.special_token_pattern = any_of(list(tokenizer.markers))
        self.escaped_pattern = any_of([name for name in tokenizer.markers if name not in (THINK, END_THINK)])
        self.known_turns: dict[str, array] = {}  # a cache of the ids of each turn that was encoded lately
        self.left_out: set[str] = set()  # the parts of conversations that the template has dropped so far

        # The token that ends a reply is the first special token that the template writes after one.
        try:
            _, has_reply, after_reply = self.render([PROBE_QUESTION, PROBE_REPLY]).rpartition(PROBE_TEXT)
        except Unusable as error:
            raise UserError(CANNOT_BE_USED.format(f"a plain question and reply is one of the {error}")) from None
        written_end = self.special_token_pattern.search(after_reply)
        stop_names = [name for name, i in tokenizer.markers.items() if i in tokenizer.stops]
        if not has_reply or not (written_end or stop_names):
            raise UserError(CANNOT_BE_USED.format("it shows no reply, or has no token that could end one"))
        self.writes_end = bool(written_end)  # if it does not, we add a stop token after each reply
        self.end_marker = written_end[0] if written_end else stop_names[0]

    def __getstate__(self) -> tuple[dict[str, Any], str | None]:
        return self.tokenizer.spec, self.date

    def __setstate__(self, state: tuple[dict[str, Any], str | None]) -> None:
        """A worker process builds its own copy, and its tokenizer's tables with it."""
        spec, date = state
        Template.__init__(self, from_spec(spec, "the chat template"), date)
        self.ids_of(self.end_marker)  # builds the tables now, before the worker's memory is limited

    @cached_property
    def has_tools(self) -> bool:
        """Whether the template shows a tool's definition, a call and its result. Most drop them silently."""
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "f", "description": "THE TOOL", "parameters": schema}}
        call = {"type": "function", "function": {"name": "f", "arguments": {"x": "THE CALL"}}, "id": "123456789"}
        probe: list[Message] = [
            PROBE_QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "THE RESULT", "name": "f", "tool_call_id": call["id"]},
        ]
        with contextlib.suppress(Unusable):
            text = self.render(probe, add_generation_prompt=True, tools=[tool])
            return all(part in text for part in ("THE TOOL", "THE CALL", "THE RESULT"))
        return False

    @cached_property
    def takes_thinking_as_text(self) -> bool:
        """Whether the template ignores `reasoning_content`, but shows a think block that is a part of the content."""
        reply = {"role": "assistant", "content": "A reply.", "reasoning_content": "THE THOUGHT"}
        as_field = self.render([PROBE_QUESTION, reply])
        as_text = self.render([PROBE_QUESTION, with_thinking_as_text(reply)])
        return "THE THOUGHT" in as_text and "THE THOUGHT" not in as_field

    @cached_property
    def no_thinking(self) -> str:
        """The empty think block that a plain reply begins with, if it does. After it, the model answers at once."""
        prompt = self.render([PROBE_QUESTION], add_generation_prompt=True)
        reply = self.written_after(prompt, [PROBE_QUESTION], PROBE_REPLY, tools=None)
        opening = reply.partition(PROBE_TEXT)[0]
        return opening if END_THINK in opening else ""

    def escaped(self, content: Any) -> Any:
        """Returns a text, or any JSON value, in which no special token's name will become that token."""
        if isinstance(content, str):
            return self.escaped_pattern.sub(lambda name: name[0][0] + ESCAPE + name[0][1:], without_surrogates(content))
        if isinstance(content, dict):
            return {self.escaped(key): self.escaped(value) for key, value in content.items()}
        if isinstance(content, list):
            return [self.escaped(item) for item in content]
        return content

    def render(self, messages: list[Message], add_generation_prompt: bool = False, tools: Tools = None) -> str:
        """Returns the text that the template writes for these messages, as `apply_chat_template` would."""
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

        ids: list[int] = []
        pieces = re.split(f"({self.special_token_pattern.pattern})", text)  # text and special tokens alternate
        for number, piece in enumerate(pieces):
            if number % 2:
                ids.append(self.tokenizer.markers[piece])
            else:
                ids += self.tokenizer.encode(piece.replace(ESCAPE, ""))
        return array("I", ids)

    def ids_by_turn(self, text: str) -> array:
        """Gives what `ids_of` does, but encodes a turn only once, however many prompts it is part of."""
        ids = array("I")
        turns = text.split(self.end_marker)
        for number, turn in enumerate(turns):
            # A turn is encoded between its two end tokens, since a special token may swallow the spaces beside it.
            if number > 0:
                turn = self.end_marker + turn
            if number < len(turns) - 1:
                turn += self.end_marker
            if turn not in self.known_turns:
                self.known_turns[turn] = self.ids_of(turn)
            turn_ids = self.known_turns[turn]
            ids += turn_ids[1:] if number > 0 else turn_ids  # the turn before has added the first end token
        return ids

    def prompt_text(self, messages: list[Message], tools: Tools = None, may_think: bool = True) -> str:
        """Returns the text that the model is given when it is to write the next reply."""
        if messages[-1].get("is_prefill"):
            prompt = self.render(messages[:-1], add_generation_prompt=True, tools=tools)
            prefill = self.escaped(messages[-1]["content"])
            if prompt.rstrip().endswith(THINK):  # the template has opened the block already
                prefill = prefill.removeprefix(THINK).lstrip("\n")
            return prompt + prefill
        prompt = self.render(messages, add_generation_prompt=True, tools=tools)
        return prompt if may_think else prompt + self.no_thinking

    def prompt_ids(self, messages: list[Message], tools: Tools = None, may_think: bool = True) -> list[int]:
        try:
            return self.ids_of(self.prompt_text(messages, tools, may_think)).tolist()
        except Unusable as error:
            raise UserError(f"this is one of the {error}") from None

    def examples(self, messages: list[Message], tools: Tools = None) -> list[Example]:
        """Returns training examples. A reply's targets are what it adds to its prompt, including its end token.

        Usually one example holds all the replies. A reply gets an example of its own if its ids are different once it
        is in the history, as when Qwen3's template drops its thinking.
        """
        uses_tools = tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
        if uses_tools and not self.has_tools:
            raise Unusable("conversations with tools, which the model's template does not show")
        if any("reasoning_content" in message for message in messages) and self.takes_thinking_as_text:
            messages = [with_thinking_as_text(message) for message in messages]
        messages = self.escaped(with_prefills_joined(messages))
        tools = self.escaped(tools)

        # We go from the last reply to the first. A reply joins the latest example if that one begins with its ids.
        examples: list[Example] = []
        latest_ids = array("I")
        for number in range(len(messages) - 1, 0, -1):
            if messages[number]["role"] != "assistant" or not messages[number].get("is_target", True):
                continue
            prompt = self.render_escaped(messages[:number], tools, add_generation_prompt=True)
            reply = self.written_after(prompt, messages[:number], messages[number], tools)
            self.check_system_is_shown(messages, prompt)
            prefill = messages[number].get("prefill")
            if prefill and prefill in reply:  # those words are given, and so are no targets
                before, _, reply = reply.partition(prefill)
                prompt += before + prefill

            prompt_ids = self.ids_by_turn(prompt)
            ids = self.ids_by_turn(prompt + reply)
            start = len(prompt_ids)
            if ids[:start] != prompt_ids:  # a token spans the two, which cannot happen when the model writes
                # The NUL takes the space that some tokenizers put before a text.
                ids = prompt_ids + self.ids_of("\0" + reply)[len(self.ids_of("\0")) :]
            try:
                end = ids.index(self.tokenizer.markers[self.end_marker], start) + 1
            except ValueError:
                raise Unusable("conversations whose reply the template does not end") from None

            if latest_ids[:end] != ids[:end]:
                latest_ids = ids
                examples.append(Example(np.array(ids), np.zeros(len(ids), bool)))
            examples[-1].is_target[start:end] = True
        return examples[::-1]

    def check_system_is_shown(self, escaped_messages: list[Message], prompt: str) -> None:
        first = escaped_messages[0]
        if first["role"] == "system" and first["content"].strip() not in prompt:
            self.left_out.add("a system message")

    def written_after(self, prompt: str, history: list[Message], reply: Message, tools: Tools) -> str:
        """Returns what the model must write after this prompt. Thinking that the template strips is put back."""
        think_block, answer = thinking_and_answer(reply)
        after_opening_tag = think_block.lstrip().removeprefix(THINK).lstrip("\n")
        thought = after_opening_tag.rstrip().removesuffix(END_THINK).strip()
        without_thinking = {key: value for key, value in reply.items() if key != "reasoning_content"}
        without_thinking["content"] = answer

        def render_with(last: Message) -> str:
            text = self.render_escaped([*history, last], tools)
            return text if self.writes_end else text.rstrip() + self.end_marker

        def reply_in(text: str, preceded_by: str) -> str:
            """Finds the reply in a text that does not begin with the prompt, as where Mistral moves the system turn."""
            head = render_with(PROBE_REPLY).rpartition(PROBE_TEXT)[0]
            if not (head and text.startswith(head.rstrip())):
                raise Unusable("conversations whose reply cannot be found in what the template makes of them")
            has_space = preceded_by[-1:].isspace() and text.startswith(head)  # which the reply then need not repeat
            return text.removeprefix(head if has_space else head.rstrip())

        def has_thought(written: str) -> bool:
            before_answer = written.rpartition(answer.strip())[0] if answer.strip() else written
            return thought in before_answer

        if prompt.rstrip().endswith(THINK):  # the template opens the block, so the model must always close it
            text = render_with(reply)
            written = text[len(prompt) :]
            if text.startswith(prompt) and END_THINK in written and has_thought(written):
                return written
            rest_of_block = after_opening_tag if thought else f"\n{END_THINK}\n\n"
            return rest_of_block + reply_in(render_with(without_thinking), "\n")

        can_think = not prompt.rstrip().endswith(END_THINK)  # some close an empty block, to turn thinking off
        text = render_with(reply if can_think else without_thinking)
        written = text[len(prompt) :] if text.startswith(prompt) else reply_in(text, prompt)
        if not has_thought(written):
            if can_think and not reply.get("tool_calls"):
                return think_block + reply_in(render_with(without_thinking), "\n")
            self.left_out.add("a reply's thinking")
        if reply.get("tool_calls") and answer.strip() not in written:
            self.left_out.add("the text beside a tool call")
        return written

    def examples_of_all(self, job: list[tuple[list[list[Message]], Tools]]) -> tuple[list[Any], set[str]]:
        """Runs in a worker process. Each item of the job is one conversation, or the two sides of a preference pair.

        Returns each item's examples, or the reason why it is Unusable, and all that the template has left out.
        """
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
        """Each id's text, with a special token spelled by its name."""
        names = {i: name.encode() for name, i in self.tokenizer.markers.items()}
        return [names.get(i, token) for i, token in enumerate(self.tokenizer.tokens)]

    def shown(self, example: Example, limit: int = 1200) -> str:
        """Returns an example as text, with each run of targets between [[ and ]]."""
        edges = np.flatnonzero(np.diff(example.is_target, prepend=False, append=False))
        shown = ""
        for number, run in enumerate(np.split(example.ids, edges)):  # context and targets alternate
            text = b"".join(self.spellings[i] for i in run.tolist()).decode(errors="replace")
            shown += f"[[{text}]]" if number % 2 else text
        shown = re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "?", shown)  # a terminal would obey control characters
        return shown if len(shown) <= limit else f"{shown[: limit // 2]} ... {shown[-limit // 2 :]}"
