"""Translates a chat template for Ollama, which runs Go's templates and not Jinja's.

It does not parse the Jinja. `go_template` renders trial conversations with the model's own template, and writes a Go
template that puts the same text around each message.
"""

import calendar
import re
from datetime import datetime

from gptkiln.corpus import chat
from gptkiln.corpus.tokenizer import Tokenizer, from_spec

# Placeholders for the messages and the date in a trial conversation: private-use characters, which no template has.
SYSTEM = "\ue000"
TURN = "\ue001"
DATE = "\ue002"
# Go code for each part of a date. Ollama's `currentDate` is YYYY-MM-DD.
GO_DATES = {
    "%Y": "{{ slice (currentDate) 0 4 }}",
    "%m": "{{ slice (currentDate) 5 7 }}",
    "%d": "{{ slice (currentDate) 8 10 }}",
}
MONTH_NAMES = {"%b": calendar.month_abbr, "%B": calendar.month_name}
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


def go_string(text: str) -> str:
    """Quotes text for Go. It leaves no quotation mark or line end inside, which could end a Modelfile's value."""
    escapes = {"\n": r"\n", '"': r"\x22", "\\": r"\x5c"}
    quoted = ""
    for char in text:
        if char in escapes:
            quoted += escapes[char]
        elif char.isprintable():
            quoted += char
        else:
            quoted += f"\\U{ord(char):08x}"
    return f'"{quoted}"'


def go_date(directive: str) -> str:
    """Returns Go code for one of strftime's directives, such as %Y. One that Go cannot compute gets today's value."""
    if directive not in MONTH_NAMES:
        return GO_DATES.get(directive) or go_text(datetime.now().strftime(directive))
    code = ""
    for month in range(1, 13):
        code += f'{{{{ if eq (slice (currentDate) 5 7) "{month:02}" }}}}{MONTH_NAMES[directive][month]}{{{{ end }}}}'
    return code


def go_text(text: str) -> str:
    """Returns Go code that writes a piece of a trial's prompt, with the real system message and today's date in it."""
    code = ""
    for piece in re.split(f"({SYSTEM}|{DATE}%.)", text):
        if piece == SYSTEM:
            code += "{{ $system }}"
        elif piece.startswith(DATE):
            code += go_date(piece[1:])
        elif piece:
            code += "{{ " + go_string(piece) + " }}"
    return code


def trial_prompt(template: chat.Template, questions: int, has_system: bool, **forms: str) -> str:
    """Renders a conversation of placeholders. A role's keyword, such as user="{} ", adds text around its messages."""
    roles = ["system"] if has_system else []
    roles += ["user", "assistant"] * (questions - 1) + ["user"]
    messages = []
    for role in roles:
        placeholder = SYSTEM if role == "system" else TURN
        messages.append({"role": role, "content": forms.get(role, "{}").format(placeholder)})
    return template.render(messages, add_generation_prompt=True)


def go_removals(template: chat.Template, role: str) -> str:
    """Returns Go code that removes from $text whatever the template removes from this role's messages."""
    has_system = role == "system"
    plain = trial_prompt(template, 2, has_system)
    removals = ""
    for form, code in REMOVALS.items():
        if trial_prompt(template, 2, has_system, **{role: form}) == plain:
            removals += f"{code}\n"
    return removals


def go_turns(template: chat.Template, has_system: bool, bos: str) -> str | None:
    """Returns Go code for all the messages, or None if the text between them does not follow a simple pattern."""

    def text_between_messages(questions: int) -> list[str]:
        return trial_prompt(template, questions, has_system).removeprefix(bos).split(TURN)

    alone = text_between_messages(1)
    short = text_between_messages(3)
    long = text_between_messages(5)
    if len(short) != 6:
        return None
    first, reply, middle, _, last, ending = short
    if alone[1:] != [ending] or long != [first, *[reply, middle] * 3, reply, last, ending]:
        return None
    pieces = {"ALONE": alone[0], "FIRST": first, "MIDDLE": middle, "LAST": last, "ENDING": ending, "REPLY": reply}
    code = {name: go_text(piece) for name, piece in pieces.items()}
    code |= {"USER_REMOVALS": go_removals(template, "user"), "REPLY_REMOVALS": go_removals(template, "assistant")}
    return re.sub(r"<(\w+)>", lambda found: code[found[1]], GO_TURNS)


def go_template(tokenizer: Tokenizer, bos: str) -> str | None:
    """Translates the chat template for Ollama, or returns None if it cannot be. Ollama itself writes `bos`."""
    # In place of the date, this version of the template writes the date's format with a placeholder before each part.
    undated = f"{{% macro strftime_now(form) %}}{{{{ form | replace('%', '{DATE}%') }}}}{{% endmacro %}}\n"
    spec = tokenizer.spec | {"chat_template": undated + (tokenizer.chat_template or "")}
    template = chat.Template(from_spec(spec, "the chat template"))
    try:
        without_system = go_turns(template, False, bos)
    except chat.Unusable:
        return None
    try:
        with_system = go_turns(template, True, bos)
        removals = go_removals(template, "system")
    except chat.Unusable:  # a Go template cannot raise an error, so this one fails with these words in the message
        with_system = '{{ call "this model takes no system message" }}\n'
        removals = ""
    if not (with_system and without_system):
        return None
    code = "{{ if .System }}{{ $text := .System }}\n" + removals + "{{ $system := $text }}\n" + with_system
    code += "{{ else }}\n" + without_system + "{{ end }}"
    return code.replace("}}\n{{", "}}\n{{-")  # the dash tells Go that the line end before it is not text
