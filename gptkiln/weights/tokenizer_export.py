"""Converts our tokenizers to a Hugging Face tokenizer.json that gives the same ids, and a chat template to Ollama's.

export_hf.py and export_gguf.py call this. Ollama runs Go's templates and not Jinja's, so `go_template` renders trial
conversations with the model's own template, and writes a Go template that puts the same text around each message.
"""

import calendar
import json
import math
import re
from datetime import datetime
from typing import Any

from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors
from tokenizers import Tokenizer as Theirs

from config import UserError
from gptkiln.corpus import chat
from gptkiln.corpus.tokenizer import BPE, CHAR_OF_BYTE, GPT2_PATTERN, Characters, Pretrained, Tokenizer, from_spec

# Stand-ins for the messages and the date in a trial conversation: private-use characters, which no template has.
SYSTEM, TURN, DATE = "\ue000", "\ue001", "\ue002"
# Go code for each part of a date. Ollama's `currentDate` is YYYY-MM-DD.
GO_DATES = {
    "%Y": "{{ slice (currentDate) 0 4 }}",
    "%m": "{{ slice (currentDate) 5 7 }}",
    "%d": "{{ slice (currentDate) 8 10 }}",
} | {
    directive: "".join(
        f'{{{{ if eq (slice (currentDate) 5 7) "{n:02}" }}}}{names[n]}{{{{ end }}}}' for n in range(1, 13)
    )
    for directive, names in (("%b", calendar.month_abbr), ("%B", calendar.month_name))
}
# Go's templates cannot search or trim, so these go through $text byte by byte. Bytes up to 32 are white space.
GO_DROP_THROUGH = (
    "{{ $rest := $text }}{{ range len $text }}"
    "{{ if ge (len $rest) (len TAG) }}{{ if eq (slice $rest 0 (len TAG)) TAG }}"
    "{{ $text = slice $rest (len TAG) }}{{ end }}{{ end }}"
    "{{ $rest = slice $rest 1 }}{{ end }}"
)
GO_TRIM_START = "{{ range len $text }}{{ if TEST (index $text 0) }}{{ $text = slice $text 1 }}{{ end }}{{ end }}"
GO_TRIM_END = (
    "{{ range len $text }}{{ $end := len (slice $text 1) }}"
    "{{ if ge 32 (index $text $end) }}{{ $text = slice $text 0 $end }}{{ end }}{{ end }}"
)
# What templates remove from a message: a message that has it, and the Go code that removes it from $text.
REMOVALS = {
    "<think>\nHm.\n</think>\n\n{}": GO_DROP_THROUGH.replace("TAG", r'"</think>\n\n"'),
    "<think>\nHm.\n</think>{}": GO_DROP_THROUGH.replace("TAG", '"</think>"'),
    "\n{}": GO_TRIM_START.replace("TEST", "eq 10"),
    " {}": GO_TRIM_START.replace("TEST", "ge 32"),
    "{} \n": GO_TRIM_END,
}
# The text before a question depends on its place, since some templates put the system message in the first or the last.
GO_TURNS = """{{ $is_first := true }}
{{ range $i, $message := .Messages }}{{ $text := .Content }}{{ $is_last := eq (len (slice $.Messages $i)) 1 }}
{{ if eq .Role "user" }}
<USER_REMOVALS>{{ if and $is_first $is_last }}<ALONE>
{{ else if $is_first }}<FIRST>
{{ else if $is_last }}<LAST>
{{ else }}<MIDDLE>{{ end }}
{{ $text }}{{ if $is_last }}<ENDING>{{ end }}{{ $is_first = false }}
{{ else if eq .Role "assistant" }}
<REPLY_REMOVALS><REPLY>{{ $text }}
{{ end }}{{ end }}
"""


def spelled(token: bytes) -> str:
    return "".join(CHAR_OF_BYTE[byte] for byte in token)


def last_merge(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    """Returns the two parts that merge into a token: what is left of its bytes after every earlier merge."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        at = min(range(len(parts) - 1), key=lambda i: ranks.get(parts[i] + parts[i + 1], math.inf))
        if parts[at] + parts[at + 1] not in ranks:
            break
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


def tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the content of tokenizer.json. It starts each text with the token that sample.py starts a prompt with."""
    content = vocabulary_json(tokenizer)
    theirs = Theirs.from_str(json.dumps(content)) if "prefix" in tokenizer.spec else None
    if theirs is None or theirs.encode("").ids:
        return content
    start = (token_names(content)[tokenizer.prefix[0]], tokenizer.prefix[0])
    theirs.post_processor = processors.TemplateProcessing([start[0], "$A"], special_tokens=[start])
    return json.loads(theirs.to_str())


def vocabulary_json(tokenizer: Tokenizer) -> dict[str, Any]:
    if isinstance(tokenizer, Pretrained):
        return tokenizer.spec["json"]
    if not isinstance(tokenizer, BPE | Characters):
        raise UserError("this model was trained with --tokenizer none, and an export needs a tokenizer")
    spell = spelled if isinstance(tokenizer, BPE) else bytes.decode
    names = {i: name for name, i in tokenizer.markers.items()}
    special = {i: names.get(i, f"<|unused {i}|>") for i, token in enumerate(tokenizer.tokens) if not token}
    vocab = {special.get(i) or spell(token): i for i, token in enumerate(tokenizer.tokens)}
    if isinstance(tokenizer, BPE):
        parts = (last_merge(token, tokenizer.ranks) for token in tokenizer.ranks)
        merges = [(spelled(pair[0]), spelled(pair[1])) for pair in parts if len(pair) == 2]
        theirs = Theirs(models.BPE(vocab, merges, ignore_merges=True))  # as tiktoken: a word that is a token is one
        theirs.decoder = decoders.ByteLevel()
        theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        if tokenizer.spec["pattern"] != GPT2_PATTERN:
            # To Oniguruma, {1,3}+ is a repeat of a repeat, and $ is the end of any line.
            pattern = tokenizer.spec["pattern"].replace("{1,3}+", "{1,3}").replace("$", r"\z")
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            theirs.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    else:
        theirs = Theirs(models.BPE(vocab, []))
        theirs.decoder = decoders.Fuse()
    theirs.add_special_tokens([AddedToken(name, special=True) for name in special.values()])
    return json.loads(theirs.to_str())


def token_names(content: dict[str, Any]) -> dict[int, str]:
    names = {i: name for name, i in content["model"]["vocab"].items()}
    return names | {token["id"]: token["content"] for token in content["added_tokens"]}


def go_string(text: str) -> str:
    """Quotes text for Go. It leaves no quotation mark or line end inside, which could end a Modelfile's value."""
    escapes = {"\n": r"\n", '"': r"\x22", "\\": r"\x5c"}
    return '"' + "".join(escapes.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '"'


def go_text(text: str) -> str:
    """Returns Go code that writes a piece of a trial's prompt, with the real system message and today's date in it."""
    code = ""
    for piece in re.split(f"({SYSTEM}|{DATE}%.)", text):
        if piece == SYSTEM:
            code += "{{ $system }}"
        elif piece.startswith(DATE):
            code += GO_DATES.get(piece[1:]) or go_text(datetime.now().strftime(piece[1:]))
        elif piece:
            code += "{{ " + go_string(piece) + " }}"
    return code


def trial_prompt(template: chat.Template, questions: int, has_system: bool, **forms: str) -> str:
    """Renders a conversation of stand-ins. A role's keyword, such as user="{} ", adds text around its messages."""
    roles = ["system"] * has_system + ["user", "assistant"] * (questions - 1) + ["user"]
    messages = [
        {"role": role, "content": forms.get(role, "{}").format(SYSTEM if role == "system" else TURN)} for role in roles
    ]
    return template.render(messages, add_generation_prompt=True)


def go_removals(template: chat.Template, role: str) -> str:
    """Returns Go code that removes from $text whatever the template removes from this role's messages."""
    has_system = role == "system"
    plain = trial_prompt(template, 2, has_system)
    return "".join(
        f"{code}\n" for form, code in REMOVALS.items() if trial_prompt(template, 2, has_system, **{role: form}) == plain
    )


def go_turns(template: chat.Template, has_system: bool, skipped: str) -> str | None:
    """Returns Go code for all the messages, or None if the text between them does not follow a simple pattern."""
    alone, short, long = (
        trial_prompt(template, questions, has_system).removeprefix(skipped).split(TURN) for questions in (1, 3, 5)
    )
    if len(short) != 6:
        return None
    first, reply, middle, _, last, ending = short
    if alone[1:] != [ending] or long != [first, *[reply, middle] * 3, reply, last, ending]:
        return None
    pieces = {"ALONE": alone[0], "FIRST": first, "MIDDLE": middle, "LAST": last, "ENDING": ending, "REPLY": reply}
    code = {name: go_text(piece) for name, piece in pieces.items()}
    code |= {"USER_REMOVALS": go_removals(template, "user"), "REPLY_REMOVALS": go_removals(template, "assistant")}
    return re.sub(r"<(\w+)>", lambda found: code[found[1]], GO_TURNS)


def go_template(tokenizer: Tokenizer, added_start: str) -> str | None:
    """Translates the chat template for Ollama, or returns None if it cannot be. Ollama itself writes `added_start`."""
    # In place of the date, this version of the template writes the date's format with a stand-in before each part.
    undated = f"{{% macro strftime_now(form) %}}{{{{ form | replace('%', '{DATE}%') }}}}{{% endmacro %}}\n"
    spec = tokenizer.spec | {"chat_template": undated + (tokenizer.chat_template or "")}
    template = chat.Template(from_spec(spec, "the chat template"))
    try:
        without_system = go_turns(template, False, added_start)
    except chat.Unusable:
        return None
    try:
        with_system, removals = go_turns(template, True, added_start), go_removals(template, "system")
    except chat.Unusable:  # Go has no way to refuse but to fail, which this does, with these words in the error
        with_system, removals = '{{ call "this model takes no system message" }}\n', ""
    if not (with_system and without_system):
        return None
    code = "{{ if .System }}{{ $text := .System }}\n" + removals + "{{ $system := $text }}\n" + with_system
    code += "{{ else }}\n" + without_system + "{{ end }}"
    return code.replace("}}\n{{", "}}\n{{-")  # the dash tells Go that the line end before it is not text
