"""Chat templates: turns a conversation into token ids, with a mask that marks the assistant's tokens as the targets.

prepare.py uses it to make training examples, and sample.py to make a prompt. A model that has no Jinja template of its
own gets SIMPLE_TEMPLATE. The template is stored with the prepared data, so run prepare.py again after you edit it.
A template is code from a stranger, so it runs only in Jinja's sandbox, in a worker process with limited time and
memory. A tokenizer's `markers` are its special tokens, by name.
"""

import contextlib
import copy
import json
import os
import pickle
import re
import signal
import subprocess
import sys
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.runtime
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
THINK, END_THINK = "<think>", "</think>"
MAX_SIZE = 2**27  # characters that one rendering may write
MAX_SECONDS = 3  # of the CPU's time, for one rendering
MAX_MEMORY = 2**29  # bytes by which a worker may grow during a request, and 500 more for each byte of the request
CANNOT_BE_USED = "the model's chat template cannot be used: {}.\nMend the template, or choose another model."
# A `role` and a `content`. A reply may also have `reasoning_content` and `tool_calls`, as transformers takes them,
# and `is_target`, which is False if the reply is only context.
Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


class Unusable(Exception):
    """A conversation that is skipped. The text says why, as prepare.py's summary counts it, with any detail in ()."""


class Refused(Exception):
    """The template does not accept this conversation."""


def refuse(reason: str) -> NoReturn:
    raise Refused(reason)


class Generation(jinja2.ext.Extension):
    """Accepts transformers' `{% generation %}` tag, and ignores it: the replies are found without its help."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, holder: Any, name: str, value: Any) -> bool:
        # Jinja's own check would be much of a simple template's time, and allows `loop.first` and the like anyway.
        is_of_loop = type(holder) is jinja2.runtime.LoopContext and not name.startswith("_")
        return is_of_loop or super().is_safe_attribute(holder, name, value)

    def unsafe_undefined(self, holder: Any, name: str) -> NoReturn:
        raise jinja2.sandbox.SecurityError(f"it reaches for Python's {name}")


@cache
def compile_template(source: str) -> jinja2.Template:
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols])
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    template = sandbox.from_string(source)
    template.globals = dict(template.globals)  # each rendering copies these, which is slow for Jinja's ChainMap
    return template


def render_template(source: str, messages: list[Message], **variables: Any) -> str:
    """Runs a chat template as transformers does, but stops one that takes too much time or memory."""
    if not is_worker:
        return in_worker(None, render_template, source, messages, **variables)
    try:
        limit_time(MAX_SECONDS)
        text = compile_template(source).render({"messages": messages, "tools": None, "documents": None} | variables)
    except (Refused, TypeError, jinja2.UndefinedError) as error:  # the last two: a message lacks what it expects
        raise Refused(first_line(error)) from None
    except MemoryError:
        raise
    except Exception as error:  # a template can raise anything
        raise UserError(CANNOT_BE_USED.format(first_line(error))) from None
    finally:
        limit_time(0)
    if len(text) > MAX_SIZE:
        raise MemoryError
    return text


is_worker = False
idle_workers: list[tuple[subprocess.Popen, "Template | None"]] = []  # each with the template that it has loaded


def in_worker(template: "Template | None", function: Callable, *arguments: Any, **named: Any) -> Any:
    """Calls a function in a worker process, or a method of that worker's copy of the template. Threads may share it."""
    try:
        worker, loaded = idle_workers.pop()
    except IndexError:
        # Not multiprocessing: it would import the caller's script again, and its workers outlive a killed parent.
        program = "import sys; sys.path.insert(0, sys.argv[1]); import chat; chat.serve()"
        worker, loaded = subprocess.Popen(
            [sys.executable, "-P", "-c", program, Path(__file__).parent],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # so that Ctrl-C reaches only the parent
        ), None  # fmt: skip
    assert worker.stdin and worker.stdout
    spec = template.tokenizer.spec if template and template is not loaded else None
    try:
        pickle.dump((spec, bool(template), pickle.dumps((function, arguments, named))), worker.stdin)
        worker.stdin.flush()
        result = pickle.load(worker.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):  # the system has ended it
        result = MemoryError()
    if isinstance(result, MemoryError):
        worker.kill()
        worker.communicate()
        raise UserError(CANNOT_BE_USED.format(f"it needs over {MAX_SECONDS} seconds or {MAX_MEMORY >> 20} MB"))
    idle_workers.append((worker, template or loaded))
    if isinstance(result, Exception):
        raise result
    return result


def serve() -> NoReturn:
    """The worker's loop. It ends with its parent, whose end closes the pipes."""
    global is_worker
    is_worker, template = True, None
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            spec, is_method, request = pickle.load(sys.stdin.buffer)
            try:
                if spec:
                    template = Template(from_spec(spec, "the chat template"))
                    template.ids_of(template.end_marker)  # builds its tables while there is no limit
                limit_memory(MAX_MEMORY + 500 * len(request))
                function, arguments, named = pickle.loads(request)
                result = function(template, *arguments, **named) if is_method else function(*arguments, **named)
            except Exception as error:
                result = error
            limit_memory(2**36)  # that is, none until the next request has been read
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # quietly, and without the wait for a tokenizer to be taken apart


def limit_time(seconds: float) -> None:
    """The timer's signal ends the process, even in the middle of a long call into C. 0 lifts the limit."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)


def limit_memory(growth: int) -> None:
    if sys.platform == "linux":  # other systems do not enforce it
        import resource

        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        with contextlib.suppress(ValueError):  # the user's own limit is lower
            resource.setrlimit(resource.RLIMIT_AS, (size + growth, resource.getrlimit(resource.RLIMIT_AS)[1]))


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
    ready = copy.copy(tokenizer)  # building a large vocabulary again would take a second
    ready.spec, ready.stops = tokenizer.spec | {"stops": stops}, stops
    return ready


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

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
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
            return render_template(self.tokenizer.chat_template or "", messages, **variables)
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

    # These two were released, and are kept for users' code.

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns a rendered text's ids, and the characters of each."""
        ids = self.ids_of(text).tolist()
        token_ends = np.cumsum([len(self.spellings[i]) for i in ids])
        char_ends = np.cumsum([0 if char == ESCAPE else len(char.encode()) for char in text])
        ends = (1 + np.searchsorted(char_ends, token_ends - token_ends[-1:] + char_ends[-1:])).tolist()
        return ids, [(min(start, end - 1), end) for start, end in zip([0, *ends], ends, strict=False)]

    def reply_after(self, prompt: str, text: str, reply: Message) -> str:
        """Returns the reply at the end of `text`."""
        found = text.rindex(self.escaped(reply["content"]).strip(), 0, text.rindex(self.end_marker))
        return text[found if prompt[-1:].isspace() else len(text[:found].rstrip()) :]
