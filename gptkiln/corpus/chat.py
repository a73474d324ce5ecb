"""Chat templates: turns a conversation into token ids, with a mask that marks the assistant's tokens as the targets.

A model that has no Jinja template of its own gets SIMPLE_TEMPLATE, which is then stored with the prepared data.

Terms in this file:

    reply         a message from the assistant
    marker        a special token. `tokenizer.markers` maps each special token's name, such as <|im_end|>, to its id
    think block   a reasoning model's chain of thought between <think> and </think>, which comes before its answer
    prefill       the first words of a reply, when the prompt supplies them for the model to continue
    probe         a made-up conversation that we render in order to learn how a template behaves
    spec          `tokenizer.spec`, the JSON description from which `from_spec` builds a tokenizer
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
from gptkiln.corpus.sandbox import BAD_TEMPLATE_MESSAGE, ConversationRefused, render_template
from gptkiln.corpus.tokenizer import Pretrained, Tokenizer, from_spec, without_surrogates

START = "<|im_start|>"
END = "<|im_end|>"
SIMPLE_TEMPLATE = (  # ChatML, which llama.cpp and Ollama know too
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# When a message's own text contains the name of a special token, ESCAPE is inserted into that name, so that the name is
# encoded as ordinary text. ESCAPE is a lone surrogate, which valid Unicode text never contains.
ESCAPE = "\ud800"
THINK = "<think>"
END_THINK = "</think>"
# To learn how a template behaves, we render these messages and look for their text in the output.
PROBE_QUESTION = {"role": "user", "content": "A question."}
PROBE_REPLY_TEXT = "THE REPLY."
PROBE_REPLY = {"role": "assistant", "content": PROBE_REPLY_TEXT}

# A message has a `role` and a `content`. A reply may also have `reasoning_content` and `tool_calls`, as in
# transformers, and `is_target`, which is False if the reply is left out of the loss. An assistant's message with
# `is_prefill` is the end of a prompt: it has the reply's first words, and the model continues them.
Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


class Unusable(Exception):
    """Raised for a conversation that must be skipped.

    prepare.py's summary prints the message after a count, so the message is a plural phrase, such as "conversations
    with an empty reply". A detail about this particular conversation may follow in parentheses.
    """


@dataclass
class Example:
    """One training sequence."""

    ids: np.ndarray
    is_target: np.ndarray  # for each id, whether the loss is computed on it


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
    if tokenizer.prefix:  # the ids that start any prompt, such as a BOS token
        names = {i: name for name, i in tokenizer.markers.items()}
        named_tokens["bos_token"] = names[tokenizer.prefix[0]]
        template = "{{ bos_token }}" + template
    return from_spec(tokenizer.spec | {"chat_template": template, "named_tokens": named_tokens}, "the chat template")


def ready_for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with a chat template, and with the token that ends a reply among its stop tokens."""
    if tokenizer.name == "none":
        raise UserError("conversations need a tokenizer, and that model or data has none")
    # `prefix` holds ids to put before any prompt, such as BOS. In a chat, the template adds those itself.
    if "prefix" in tokenizer.spec:
        spec = {key: value for key, value in tokenizer.spec.items() if key != "prefix"}
        tokenizer = from_spec(spec, "the chat template")
    if not tokenizer.chat_template:
        tokenizer = with_simple_template(tokenizer)

    end_of_reply = tokenizer.markers[Template(tokenizer).end_marker]
    ready = without_token_healing(tokenizer)
    ready.stops = list(dict.fromkeys([*tokenizer.stops, end_of_reply]))
    ready.spec = tokenizer.spec | {"stops": ready.stops}
    return ready


def without_token_healing(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with token healing off, since a chat prompt must have the ids that it had in training.

    Token healing removes a trailing space from a prompt, so that the model can generate the space with the next word.
    """
    copied = copy.copy(tokenizer)  # building a large vocabulary again would take a second
    copied.heals_prompts = False
    return copied


def with_end_of_reply_as_stop(tokenizer: Tokenizer) -> Tokenizer:
    """Adds the token that ends a reply to the stop tokens, for an export. A model's config may lack that token."""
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
    """Decodes ids to text. Special tokens are dropped, except for <think> and </think>."""
    markers = {tokenizer.markers[name]: name.encode() for name in (THINK, END_THINK) if name in tokenizer.markers}
    return b"".join(markers.get(i) or tokenizer.tokens[i] for i in ids).decode(errors="replace")


def with_thinking_as_text(message: Message) -> Message:
    """Returns the message with its `reasoning_content` moved into its content, as a think block."""
    others = {key: value for key, value in message.items() if key != "reasoning_content"}
    return others | {"content": "".join(thinking_and_answer(message))}


def with_prefills_joined(messages: list[Message]) -> list[Message]:
    """Merges each prefill with the reply that continues it. The merged message's `prefill` key keeps the prefill."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].get("is_prefill"):
            prefill = joined.pop()["content"]
            message = message | {"content": prefill + message["content"], "prefill": prefill}
        joined.append(message)
    return joined


def pattern_for_any(names: list[str]) -> re.Pattern[str]:
    """Returns a regex that matches any of these names, and prefers the longest. With no names, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


class Template:
    """A tokenizer's chat template, with the methods that make prompts and training examples from it."""

    def __init__(self, tokenizer: Tokenizer, date: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.date = date  # for a template that includes the date; None means today
        self.special_token_pattern = pattern_for_any(list(tokenizer.markers))
        self.pattern_to_escape = pattern_for_any([name for name in tokenizer.markers if name not in (THINK, END_THINK)])
        self.ids_cache: dict[str, array] = {}  # the token ids of recently encoded turns, by their text
        self.left_out: set[str] = set()  # for a warning: what the template has dropped, such as "a system message"

        # The token that ends a reply is the first special token that the template puts after the reply's text.
        try:
            _, has_reply, after_reply = self.render([PROBE_QUESTION, PROBE_REPLY]).rpartition(PROBE_REPLY_TEXT)
        except Unusable as error:
            raise UserError(BAD_TEMPLATE_MESSAGE.format(f"a plain question and reply is one of the {error}")) from None
        end_token_match = self.special_token_pattern.search(after_reply)
        stop_names = [name for name, i in tokenizer.markers.items() if i in tokenizer.stops]
        if not has_reply or not (end_token_match or stop_names):
            raise UserError(BAD_TEMPLATE_MESSAGE.format("it shows no reply, or has no token that could end one"))
        self.renders_end_token = bool(end_token_match)  # if False, we add a stop token after each reply
        self.end_marker = end_token_match[0] if end_token_match else stop_names[0]

    def __getstate__(self) -> tuple[dict[str, Any], str | None]:
        return self.tokenizer.spec, self.date

    def __setstate__(self, state: tuple[dict[str, Any], str | None]) -> None:
        """Rebuilds the template and its tokenizer when they are unpickled in a worker process (see sandbox.py)."""
        spec, date = state
        Template.__init__(self, from_spec(spec, "the chat template"), date)
        self.ids_of(self.end_marker)  # builds the tokenizer's lazy tables before the worker's memory is limited

    @cached_property
    def supports_tools(self) -> bool:
        """Whether the template renders tool definitions, calls and results. Most templates drop them silently."""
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
        """Whether the template ignores `reasoning_content`, but keeps a think block that is part of the content."""
        reply = {"role": "assistant", "content": "A reply.", "reasoning_content": "THE THOUGHT"}
        as_field = self.render([PROBE_QUESTION, reply])
        as_text = self.render([PROBE_QUESTION, with_thinking_as_text(reply)])
        return "THE THOUGHT" in as_text and "THE THOUGHT" not in as_field

    @cached_property
    def empty_think_block(self) -> str:
        """The empty think block that the template puts before a reply without reasoning, or "" if it puts none.

        Appending this text to a prompt makes a reasoning model answer at once.
        """
        prompt = self.render([PROBE_QUESTION], add_generation_prompt=True)
        reply = self.reply_text_after(prompt, [PROBE_QUESTION], PROBE_REPLY, tools=None)
        opening = reply.partition(PROBE_REPLY_TEXT)[0]
        return opening if END_THINK in opening else ""

    def escaped(self, content: Any) -> Any:
        """Inserts ESCAPE into the names of special tokens in a text or JSON value, so that they stay ordinary text.

        <think> and </think> are not escaped.
        """
        if isinstance(content, str):
            return self.pattern_to_escape.sub(
                lambda name: name[0][0] + ESCAPE + name[0][1:], without_surrogates(content)
            )
        if isinstance(content, dict):
            return {self.escaped(key): self.escaped(value) for key, value in content.items()}
        if isinstance(content, list):
            return [self.escaped(item) for item in content]
        return content

    def render(self, messages: list[Message], add_generation_prompt: bool = False, tools: Tools = None) -> str:
        """Returns the rendered text of these messages, as transformers' `apply_chat_template` would."""
        return self.render_escaped(self.escaped(messages), self.escaped(tools), add_generation_prompt)

    def render_escaped(self, messages: list[Message], tools: Tools, add_generation_prompt: bool = False) -> str:
        """Like `render`, for messages and tools that have already been through `escaped`."""
        variables = self.tokenizer.named_tokens | {"add_generation_prompt": add_generation_prompt, "tools": tools}
        try:
            return render_template(self.tokenizer.chat_template or "", messages, self.date, **variables)
        except ConversationRefused as reason:
            raise Unusable(f"conversations that the template refuses ({str(reason)[:80]})") from None

    def ids_of(self, text: str) -> array:
        """Encodes rendered text. Unlike `tokenizer.encode`, it turns the name of a special token into that token."""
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

    def cached_ids_of(self, text: str) -> array:
        """Returns the same ids as `ids_of`, but encodes each turn only once, however many prompts contain that turn."""
        ids = array("I")
        turns = text.split(self.end_marker)
        for number, turn in enumerate(turns):
            # A turn is encoded together with the end tokens before and after it, since a special token may absorb the
            # spaces beside it.
            if number > 0:
                turn = self.end_marker + turn
            if number < len(turns) - 1:
                turn += self.end_marker
            if turn not in self.ids_cache:
                self.ids_cache[turn] = self.ids_of(turn)
            turn_ids = self.ids_cache[turn]
            ids += turn_ids[1:] if number > 0 else turn_ids  # the previous turn already added this end token
        return ids

    def prompt_text(self, messages: list[Message], tools: Tools = None, may_think: bool = True) -> str:
        """Returns the prompt from which the model generates the next reply. `may_think=False` turns reasoning off."""
        if messages[-1].get("is_prefill"):
            prompt = self.render(messages[:-1], add_generation_prompt=True, tools=tools)
            prefill = self.escaped(messages[-1]["content"])
            if prompt.rstrip().endswith(THINK):  # the template has already opened the think block
                prefill = prefill.removeprefix(THINK).lstrip("\n")
            return prompt + prefill
        prompt = self.render(messages, add_generation_prompt=True, tools=tools)
        return prompt if may_think else prompt + self.empty_think_block

    def prompt_ids(self, messages: list[Message], tools: Tools = None, may_think: bool = True) -> list[int]:
        try:
            return self.ids_of(self.prompt_text(messages, tools, may_think)).tolist()
        except Unusable as error:
            raise UserError(f"this is one of the {error}") from None

    def examples(self, messages: list[Message], tools: Tools = None) -> list[Example]:
        """Returns a conversation's training examples. The targets are each reply's tokens, including its end token.

        Usually one example holds all the replies. But some templates render a reply differently once later turns follow
        it: Qwen3's drops the think block. Such a reply gets an example of its own, in which it is the last message.
        """
        uses_tools = tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
        if uses_tools and not self.supports_tools:
            raise Unusable("conversations with tools, which the model's template does not show")
        if any("reasoning_content" in message for message in messages) and self.takes_thinking_as_text:
            messages = [with_thinking_as_text(message) for message in messages]
        messages = self.escaped(with_prefills_joined(messages))
        tools = self.escaped(tools)

        # We go from the last reply to the first. If the example that was created most recently begins with this reply's
        # prompt and tokens, the reply is marked as a target in that example. Otherwise it gets a new example.
        examples: list[Example] = []
        latest_ids = array("I")
        for index in range(len(messages) - 1, 0, -1):
            if messages[index]["role"] != "assistant" or not messages[index].get("is_target", True):
                continue
            prompt = self.render_escaped(messages[:index], tools, add_generation_prompt=True)
            reply = self.reply_text_after(prompt, messages[:index], messages[index], tools)
            self.check_renders_system_message(messages, prompt)
            prefill = messages[index].get("prefill")
            if prefill and prefill in reply:  # the prefill is part of the prompt, so it is left out of the loss
                before, _, reply = reply.partition(prefill)
                prompt += before + prefill

            prompt_ids = self.cached_ids_of(prompt)
            ids = self.cached_ids_of(prompt + reply)
            start = len(prompt_ids)
            if ids[:start] != prompt_ids:
                # One token spans the end of the prompt and the start of the reply. That cannot happen in generation, so
                # the reply is encoded separately. Some tokenizers put a space before any text; we let a leading NUL
                # character receive that space, and then drop the NUL's ids.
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

    def check_renders_system_message(self, escaped_messages: list[Message], prompt: str) -> None:
        """Notes in `left_out` if the conversation's system message is missing from the rendered prompt."""
        first = escaped_messages[0]
        if first["role"] == "system" and first["content"].strip() not in prompt:
            self.left_out.add("a system message")

    def reply_text_after(self, prompt: str, history: list[Message], reply: Message, tools: Tools) -> str:
        """Returns the text that the model must generate after `prompt` in order to give this reply.

        `prompt` is the rendered `history`. If the template strips the reply's think block, the block is put back.
        """
        think_block, answer = thinking_and_answer(reply)
        after_opening_tag = think_block.lstrip().removeprefix(THINK).lstrip("\n")
        thought = after_opening_tag.rstrip().removesuffix(END_THINK).strip()
        without_thinking = {key: value for key, value in reply.items() if key != "reasoning_content"}
        without_thinking["content"] = answer

        def render_with(last_message: Message) -> str:
            text = self.render_escaped([*history, last_message], tools)
            return text if self.renders_end_token else text.rstrip() + self.end_marker

        def extract_reply(text: str, preceded_by: str) -> str:
            """Returns the reply's part of a rendered conversation that does not begin with the prompt.

            Mistral's template causes this, because it moves the system message. `preceded_by` is the text that will
            come before the result.
            """
            before_reply = render_with(PROBE_REPLY).rpartition(PROBE_REPLY_TEXT)[0]
            if not (before_reply and text.startswith(before_reply.rstrip())):
                raise Unusable("conversations whose reply cannot be found in what the template makes of them")
            # If whitespace already precedes the reply, the reply need not repeat the template's whitespace.
            has_space = preceded_by[-1:].isspace() and text.startswith(before_reply)
            return text.removeprefix(before_reply if has_space else before_reply.rstrip())

        def contains_thought(reply_text: str) -> bool:
            before_answer = reply_text.rpartition(answer.strip())[0] if answer.strip() else reply_text
            return thought in before_answer

        if prompt.rstrip().endswith(THINK):  # the template opens the think block, so the model must always close it
            text = render_with(reply)
            reply_text = text[len(prompt) :]
            if text.startswith(prompt) and END_THINK in reply_text and contains_thought(reply_text):
                return reply_text
            rest_of_block = after_opening_tag if thought else f"\n{END_THINK}\n\n"
            return rest_of_block + extract_reply(render_with(without_thinking), "\n")

        # Some templates turn reasoning off by ending the prompt with an empty think block.
        can_think = not prompt.rstrip().endswith(END_THINK)
        text = render_with(reply if can_think else without_thinking)
        reply_text = text[len(prompt) :] if text.startswith(prompt) else extract_reply(text, prompt)
        if not contains_thought(reply_text):
            if can_think and not reply.get("tool_calls"):
                return think_block + extract_reply(render_with(without_thinking), "\n")
            self.left_out.add("a reply's thinking")
        if reply.get("tool_calls") and answer.strip() not in reply_text:
            self.left_out.add("the text beside a tool call")
        return reply_text

    def examples_of_all(self, job: list[tuple[list[list[Message]], Tools]]) -> tuple[list[Any], set[str]]:
        """Makes the examples for a batch of conversations. It runs in a worker process.

        Each item of `job` has a list of conversations, and their tools. The list has one conversation, or for a
        preference pair two: the one with the chosen reply and the one with the rejected reply.

        Returns, for each item, its examples or its Unusable error; and also `left_out`, for the parent process.
        """
        results: list[list[Example] | Unusable] = []
        self.ids_cache.clear()
        for conversations, tools in job:
            try:
                results.append([example for messages in conversations for example in self.examples(messages, tools)])
            except Unusable as reason:
                results.append(reason)
        return results, self.left_out

    @cached_property
    def token_texts(self) -> list[bytes]:
        """The text of each token, indexed by id. A special token's text is its name, such as <|im_end|>."""
        names = {i: name.encode() for name, i in self.tokenizer.markers.items()}
        return [names.get(i, token) for i, token in enumerate(self.tokenizer.tokens)]

    def shown(self, example: Example, limit: int = 1200) -> str:
        """Formats an example for printing, with each run of target tokens between [[ and ]]."""
        edges = np.flatnonzero(np.diff(example.is_target, prepend=False, append=False))
        shown = ""
        for number, run in enumerate(np.split(example.ids, edges)):  # context and targets alternate
            text = b"".join(self.token_texts[i] for i in run.tolist()).decode(errors="replace")
            shown += f"[[{text}]]" if number % 2 else text
        shown = re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "?", shown)  # a terminal would obey control characters
        return shown if len(shown) <= limit else f"{shown[: limit // 2]} ... {shown[-limit // 2 :]}"
