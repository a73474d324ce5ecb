"""Reads chat datasets: turns each record, whatever its dataset's names for things, into a plain `Conversation`.

To read another dataset, add its names to the tables below.
"""

import contextlib
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from gptkiln.common.messages import say_once
from gptkiln.common.options import Reading
from gptkiln.corpus import choices, fields, rendered, tokenizer
from gptkiln.corpus.chat import Message, Tools, Unusable, thinking_and_answer
from gptkiln.corpus.choices import Choices
from gptkiln.corpus.fields import Fields, Names, parsed, truth_of

# Each meaning, and the names that datasets give it, best first. Letter case, spaces and underscores do not count.
RECORD = Names(
    turns="messages conversations conversation dialog dialogue chat turns contents",
    system="system system_prompt system_message system_instruction",
    history="history",
    prompt="instruction instructions prompt prompts question questions query problem user human input inputs",
    context="input context passage",  # all of these follow the prompt
    choices="choices options",
    thinking="reasoning_content thinking reasoning",
    reply="output outputs completion response responses answer answers reply solution assistant target targets "
    "answer_key correct_answer",
    chosen="chosen chosen_messages chosen_response response_chosen preferred_output response_j",
    rejected="rejected rejected_messages rejected_response response_rejected non_preferred_output response_k",
    is_good="label kto_tag",
    tools="tools functions",
    images="images image",
    recordings="audios audio videos video",
)
TURN = Names(
    role="role from speaker author",
    content="content value text parts",
    thinking="reasoning_content thinking reasoning",
    is_target="weight loss_weight loss train training",
    calls="tool_calls function_call",
    name="name",
    tool_call_id="tool_call_id",
)
PART = Names(type="type", content="text value content thinking")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),  # ShareGPT's: an assistant's turn, which is a call in JSON
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"),
}
PARTS = {
    **dict.fromkeys(["text", "input_text", "output_text"], "text"),
    **dict.fromkeys(["reasoning", "thinking"], "thinking"),
    **dict.fromkeys(["tool_call", "tool_use"], "call"),
}
SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")  # as in hh-rlhf, where a conversation is one string
MAX_TURNS = 1000  # finding the targets renders a conversation again for each reply
MAX_DEPTH = 50  # of the nesting in a tool's definition or arguments
Format = Literal["text", "chat", "preference", "prompts"]


@dataclass
class Conversation:
    messages: list[Message]  # it ends with a reply that is a target
    tools: Tools = None
    rejected: Message | None = None  # for a preference pair: a worse reply, in place of the last
    unused: list[str] = field(default_factory=list)  # the record's other fields
    place: str = ""  # its file and line
    choices: Choices = field(default_factory=dict)  # of a multiple-choice question
    accepted: list[str] = field(default_factory=list)  # for a quiz: the answers that are right besides the last reply
    record: dict[str, Any] | None = None  # for --format prompts, whose last reply is empty: what a reward is given

    @cached_property
    def asks(self) -> str:
        """All but the replies, without letter case or spacing. Records that ask the same belong in one split."""
        said = (message["content"] for message in self.messages if message["role"] != "assistant")
        return " ".join(" ".join(said).casefold().split())

    @property
    def answers(self) -> str:
        return "".join("\n" + message["content"] for message in self.messages if message["role"] == "assistant")

    @property
    def sides(self) -> list[list[Message]]:
        return [self.messages, [*self.messages[:-1], self.rejected]] if self.rejected else [self.messages]

    @property
    def text(self) -> str:
        """All that it holds, for placing it in a split and for training a vocabulary."""
        lines = [json.dumps(self.tools, ensure_ascii=False)] if self.tools else []
        for message in [*self.messages, self.rejected] if self.rejected else self.messages:
            lines += [message["role"], "".join(thinking_and_answer(message))]
            lines += [json.dumps(message["tool_calls"], ensure_ascii=False)] if "tool_calls" in message else []
        return tokenizer.without_surrogates("\n".join(lines) + "\n")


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


def fields_of(record: Any, names: Names) -> Fields:
    if isinstance(record, list):  # a bare list of messages, as in nanochat
        return Fields({"messages": record}, names)
    if isinstance(record, dict) and isinstance(inner := record.get("input"), dict) and "messages" in inner:
        return Fields({key: record[key] for key in record if key != "input"} | inner, names)  # OpenAI's pairs
    if isinstance(record, dict) and rendered.is_rendered(record.get("text")):
        others = Fields({key: record[key] for key in record if key != "text"}, names)
        return (
            others
            if format_of(others)
            else Fields(others.left | {"messages": rendered.chatml_turns(record["text"])}, names)
        )
    return Fields(record, names)


def format_of(record: Fields) -> Format | None:
    if record.has("chosen") and record.has("rejected"):
        return "preference"
    has_turns = any(isinstance(turn, dict | list) for turn in listed(parsed(record.peek("turns"))))
    has_exchange = record.has("prompt") and (record.has("reply") or record.has("chosen"))
    if not (has_turns or has_exchange):
        return None
    worse = record.peek("rejected")  # beside a whole conversation, it is another last reply, unless it is a yes or no
    return "preference" if worse is not None and truth_of(worse) is None else "chat"


def history_in(record: Fields, unused: list[str], offered: Choices) -> list[Message]:
    """Returns the record's list of turns, or else its prompt with its choices, after any history."""
    if isinstance(turns := parsed(record.peek("turns")), list) and turns:
        record.take("turns")
        return turns_from(turns, unused)
    prompt = messages_from(record.take("prompt"), "user", unused, may_be_transcript=record.has("rejected"))
    if prompt and prompt[-1]["role"] == "user":
        texts = [prompt[-1]["content"], *map(text_of, record.take_all("context"))]
        texts += [choices.as_lines(offered)] if any(map(str.strip, texts)) else []
        prompt[-1]["content"] = "\n\n".join(text for text in texts if text.strip())
    return turns_from(record.take("history"), unused) + as_context(prompt)


def with_reply(history: list[Message], value: Any, unused: list[str], in_pair: bool) -> list[Message]:
    """Puts a reply after its history. In some datasets the reply's field repeats the whole conversation."""
    turns = messages_from(value, "assistant", unused, may_be_transcript=in_pair)
    if not turns:
        raise Unusable("conversations with an empty reply")
    if turns[0]["role"] not in ("system", "user"):
        if in_pair and history and history[-1]["role"] == "assistant":
            raise Unusable("pairs whose prompt already ends with a reply")
        return history + turns
    asked = {message["content"].strip() for message in turns if message["role"] != "assistant"} | {""}
    is_repeated = all(message["content"].strip() in asked for message in history if message["role"] != "assistant")
    return turns if is_repeated else history + turns


def checked(messages: list[Message], unused: list[str]) -> list[Message]:
    """Returns the messages up to the last reply that is a target, unless something is wrong with them."""
    replies = [number for number, message in enumerate(messages) if message["role"] == "assistant" and number > 0]
    targets = [number for number in replies if messages[number].get("is_target", True)]
    if not targets:
        raise Unusable(f"conversations with no reply{' that is marked for training' if replies else ''}")
    if targets[-1] >= MAX_TURNS:
        raise Unusable(f"conversations of more than {MAX_TURNS:,} turns")
    if targets[-1] < len(messages) - 1:
        unused.append("the turns after the last reply")
    for message in (messages := messages[: targets[-1] + 1]):
        if rendered.is_rendered(message["content"]):
            raise Unusable(f"{rendered.BY_ANOTHER_TEMPLATE} (inside a message)")
        if message["role"] == "assistant":
            message["content"] = rendered.without_end_marker(message["content"])
        if message["role"] in ("user", "assistant") and not (message["content"].strip() or "tool_calls" in message):
            raise Unusable(f"conversations with an empty {'question' if message['role'] == 'user' else 'reply'}")
    return messages


def reply_and_others(value: Any, offered: Choices, is_quiz: bool) -> tuple[Any, list[str]]:
    """Returns what a reply's field says, and the other answers that a quiz accepts."""
    if offered and isinstance(value, str | int) and (label := choices.label_of(value, offered)):
        in_full = f"{label}. {offered[label]}"
        is_index = str(value).strip().isdecimal() and str(value).strip() not in (label, offered[label])
        return in_full if is_index else value, [label, offered[label], in_full]
    answers = answers_in(parsed(value)) if is_quiz else []
    if isinstance(value, str) and answers and all(type(item) is not str for item in listed(parsed(value))):
        answers = []  # "[1, 2]" is one answer, whereas "['a', 'b']" is how a table's cell holds a list
    return (answers[0], answers[1:]) if answers else (value, [])


def conversation_in(value: Any, names: Names = RECORD, as_pair: bool = False, is_quiz: bool = False) -> Conversation:
    record, unused = fields_of(value, names), list[str]()
    if fields.is_blank(value):
        raise Unusable("empty records")
    is_pair = (found := format_of(record)) == "preference"
    if not found or (as_pair and not is_pair):
        there = f"it has {', '.join(value):.100}" if isinstance(value, dict) else f"it is {value!r:.40}"
        raise Unusable(f"records that are not {'pairs' if as_pair else 'conversations'} ({there})")
    is_labelled = truth_of(record.peek("is_good")) is not None
    if is_labelled and not truth_of(record.take("is_good")):
        raise Unusable("conversations whose label marks the reply as bad")

    reply = "chosen" if record.has("chosen") else "reply"
    offered = {} if record.peek("turns") else choices.take_choices(record)
    may_be_whole = record.peek("turns") and not (is_pair and reply == "chosen")
    messages = history = history_in(record, unused, offered)
    accepted: list[str] = []
    if may_be_whole and history and history[-1]["role"] == "assistant":  # then a reply's field does not count
        history = as_context(history[:-1])
    elif record.has(reply):
        said, accepted = reply_and_others(record.take(reply), offered, is_quiz)
        messages = with_reply(history, said, unused, is_pair)
    if is_pair or is_labelled:  # the verdict is on the last reply alone
        messages = as_context(messages[:-1]) + messages[-1:]
    system = []
    if record.peek("system") and messages and messages[0]["role"] != "system":
        system = messages_from(record.take("system"), "system", unused)
    conversation = Conversation(checked(system + messages, unused), tools_in(record.take("tools")))
    conversation.choices, conversation.accepted = offered, accepted
    *before, last = conversation.messages
    if as_pair:
        worse = system + with_reply(history, record.take("rejected"), unused, is_pair)
        *also_before, conversation.rejected = checked(worse, unused)
        if as_context(also_before) != before or conversation.rejected == last:
            raise Unusable("pairs that do not differ in their last reply alone")
    elif isinstance(record.peek("thinking"), str) and not thinking_and_answer(last)[0]:
        last["reasoning_content"] = text_of(record.take("thinking"))

    has_recording = record.peek("recordings") and any(re.search("<(audio|video)>", m["content"]) for m in before)
    if record.peek("images") or has_recording:
        raise Unusable(f"conversations about images, sound or video (it has {', '.join(record.left):.100})")
    conversation.unused = [*record.left, *unused]
    return conversation


def prompt_in(value: Any, names: Names, is_chat: bool) -> tuple[list[Message], Tools]:
    """Returns what a record asks: its messages without a last reply, or else its text as a user's message."""
    written = [value, Fields(value, names).peek("prompt"), *fields.values_at(value, "text")]
    if not is_chat and (text := next(filter(rendered.is_rendered, written), None)):  # it is to be continued as it is
        return [{"role": "user", "content": text_of(text)}], None
    record = fields_of(value, names)
    questions = listed(parsed(record.peek("turns")))
    if questions and all(isinstance(question, str) for question in questions):  # as in MT-Bench, which has no replies
        if len(questions) > 1:
            say_once("where a record has several questions and no replies between them, the first is answered")
        messages = [{"role": "user", "content": text_of(questions[0])}]
    elif record.has("turns") or record.has("prompt"):
        messages = history_in(record, [], choices.take_choices(record))
    else:
        texts = (
            [value] if isinstance(value, str) else fields.values_at(value, "text") or fields.values_at(value, "content")
        )
        messages = [{"role": "user", "content": text_of(text)} for text in texts[:1]]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise Unusable("records with no `prompt`, `question`, `messages` or `text`")
    if not messages[-1]["content"].strip():
        raise Unusable("records with an empty prompt")
    if record.peek("system") and messages[0]["role"] != "system":
        messages = messages_from(record.take("system"), "system", []) + messages
    return messages, tools_in(record.take("tools"))


def prompt_with_fields(value: Any, names: Names) -> Conversation:
    """For --format prompts. As in TRL, a reward gets the `prompt` in the record's own form, and its other fields."""
    if fields.is_blank(value):
        raise Unusable("empty records")
    messages, tools = prompt_in(value, names, is_chat=True)
    record = fields_of(value, names)
    key = next((key for key in (*record.keys["turns"], *record.keys["prompt"]) if key in record.left), "text")
    is_text = len(messages) == 1 and not isinstance(parsed(record.left.get(key)), list)
    others = {name: x for name, x in value.items() if name not in (key, "prompt")} if isinstance(value, dict) else {}
    conversation = Conversation([*as_context(messages), {"role": "assistant", "content": ""}], tools)
    conversation.record = {"prompt": messages[0]["content"] if is_text else messages} | others
    with contextlib.suppress(Unusable):  # it need have no reply
        answered = conversation_in(value, names, is_quiz=True)
        conversation.accepted = [answered.messages[-1]["content"], *answered.accepted]
        conversation.choices = answered.choices
    return conversation


def names_for(reading: Reading, as_pair: bool = False) -> Names:
    """A field that the user has named is the whole prompt, or the whole reply."""
    changes: dict[str, tuple[str, ...]] = {}
    if reading.prompt_field:
        changes |= {"prompt": (reading.prompt_field,), "context": (), "turns": ()}
    if reading.reply_field:
        changes |= {"chosen": (), "reply": ()} | {"chosen" if as_pair else "reply": (reading.reply_field,)}
    return RECORD.replaced(changes)
