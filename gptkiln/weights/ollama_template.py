"""Translates a chat template for Ollama, which runs Go's templates and not Jinja's.

The Jinja is not parsed. Instead, `go_template` renders probe conversations, whose messages are placeholders, with the
model's own template. It then writes a Go template that puts the same text around each message.
"""

import calendar
import re
from datetime import datetime

from gptkiln.corpus import chat
from gptkiln.corpus.tokenizer import Tokenizer, from_spec

# Placeholders for the system message, any other message and the date in a probe conversation. They are Unicode
# private-use characters, which no template contains.
SYSTEM_PLACEHOLDER = "\ue000"
MESSAGE_PLACEHOLDER = "\ue001"
DATE_PLACEHOLDER = "\ue002"
# Go code for each part of a date. Ollama's `currentDate` is YYYY-MM-DD.
GO_DATES = {
    "%Y": "{{ slice (currentDate) 0 4 }}",
    "%m": "{{ slice (currentDate) 5 7 }}",
    "%d": "{{ slice (currentDate) 8 10 }}",
}
MONTH_NAMES = {"%b": calendar.month_abbr, "%B": calendar.month_name}
# Go's templates cannot search or trim, so the next three snippets loop over the bytes of $text. TAG and TEST are filled
# in by REMOVALS. Bytes up to 32 count as white space. The first snippet removes everything up to and including the last
# TAG.
GO_REMOVE_UP_TO_TAG = (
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
# Chat templates may remove reasoning or white space from a message. Each key is a format that adds such text around a
# message, and its value is the Go code that removes that text from $text.
REMOVALS = {
    "<think>\nHm.\n</think>\n\n{}": GO_REMOVE_UP_TO_TAG.replace("TAG", r'"</think>\n\n"'),
    "<think>\nHm.\n</think>{}": GO_REMOVE_UP_TO_TAG.replace("TAG", '"</think>"'),
    "\n{}": GO_TRIM_START.replace("TEST", "eq 10"),
    " {}": GO_TRIM_START.replace("TEST", "ge 32"),
    "{} \n": GO_TRIM_END,
}
# `go_message_loop` fills in the <SLOTS>. The text before a user message depends on whether the message is the only, the
# first, the last or a middle one, since some templates put the system message inside the first or the last.
GO_MESSAGE_LOOP = """{{ $is_first := true }}
{{ range $i, $message := .Messages }}{{ $text := .Content }}{{ $is_last := eq (len (slice $.Messages $i)) 1 }}
{{ if eq .Role "user" }}
<USER_REMOVALS>{{ if and $is_first $is_last }}<BEFORE_ONLY>
{{ else if $is_first }}<BEFORE_FIRST>
{{ else if $is_last }}<BEFORE_LAST>
{{ else }}<BEFORE_MIDDLE>{{ end }}
{{ $text }}{{ if $is_last }}<GENERATION_PROMPT>{{ end }}{{ $is_first = false }}
{{ else if eq .Role "assistant" }}
<REPLY_REMOVALS><BEFORE_REPLY>{{ $text }}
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
    """Returns Go code for a strftime directive, such as %Y. A directive that Go cannot compute gets today's value."""
    if directive not in MONTH_NAMES:
        return GO_DATES.get(directive) or go_text(datetime.now().strftime(directive))
    code = ""
    for month in range(1, 13):
        code += f'{{{{ if eq (slice (currentDate) 5 7) "{month:02}" }}}}{MONTH_NAMES[directive][month]}{{{{ end }}}}'
    return code


def go_text(text: str) -> str:
    """Returns Go code that outputs a piece of a rendered probe, with the real system message and date filled in."""
    code = ""
    for piece in re.split(f"({SYSTEM_PLACEHOLDER}|{DATE_PLACEHOLDER}%.)", text):
        if piece == SYSTEM_PLACEHOLDER:
            code += "{{ $system }}"
        elif piece.startswith(DATE_PLACEHOLDER):
            code += go_date(piece[1:])
        elif piece:
            code += "{{ " + go_string(piece) + " }}"
    return code


def render_probe(template: chat.Template, user_messages: int, has_system: bool, **format_by_role: str) -> str:
    """Renders a conversation whose messages are placeholders, and which ends with a user message.

    A keyword that names a role, such as user="{} ", gives a format that adds text around that role's messages.
    """
    roles = ["system"] if has_system else []
    roles += ["user", "assistant"] * (user_messages - 1) + ["user"]
    messages = []
    for role in roles:
        placeholder = SYSTEM_PLACEHOLDER if role == "system" else MESSAGE_PLACEHOLDER
        messages.append({"role": role, "content": format_by_role.get(role, "{}").format(placeholder)})
    return template.render(messages, add_generation_prompt=True)


def go_removals(template: chat.Template, role: str) -> str:
    """Returns Go code that removes from $text whatever the template removes from this role's messages."""
    has_system = role == "system"
    plain = render_probe(template, 2, has_system)
    removals = ""
    for message_format, code in REMOVALS.items():
        if render_probe(template, 2, has_system, **{role: message_format}) == plain:
            removals += f"{code}\n"
    return removals


def go_message_loop(template: chat.Template, has_system: bool, bos: str) -> str | None:
    """Returns Go code for all the messages, or None if the text between them does not follow a simple pattern."""

    def text_between_messages(user_messages: int) -> list[str]:
        return render_probe(template, user_messages, has_system).removeprefix(bos).split(MESSAGE_PLACEHOLDER)

    one_turn = text_between_messages(1)
    three_turns = text_between_messages(3)
    five_turns = text_between_messages(5)
    if len(three_turns) != 6:  # three user messages and two replies have six pieces of text around them
        return None
    before_first, before_reply, before_middle, _, before_last, generation_prompt = three_turns
    expected_five_turns = [
        before_first,
        *[before_reply, before_middle] * 3,
        before_reply,
        before_last,
        generation_prompt,
    ]
    if one_turn[1:] != [generation_prompt] or five_turns != expected_five_turns:
        return None
    pieces = {
        "BEFORE_ONLY": one_turn[0],
        "BEFORE_FIRST": before_first,
        "BEFORE_MIDDLE": before_middle,
        "BEFORE_LAST": before_last,
        "GENERATION_PROMPT": generation_prompt,
        "BEFORE_REPLY": before_reply,
    }
    code = {name: go_text(piece) for name, piece in pieces.items()}
    code |= {"USER_REMOVALS": go_removals(template, "user"), "REPLY_REMOVALS": go_removals(template, "assistant")}
    return re.sub(r"<(\w+)>", lambda match: code[match[1]], GO_MESSAGE_LOOP)


def go_template(tokenizer: Tokenizer, bos: str) -> str | None:
    """Translates the chat template for Ollama, or returns None if it cannot be. Ollama itself writes `bos`."""
    # This macro makes the template output the date's format string instead of the date, with a placeholder before each
    # directive, so that `go_text` can find the directives.
    date_macro = (
        f"{{% macro strftime_now(form) %}}{{{{ form | replace('%', '{DATE_PLACEHOLDER}%') }}}}{{% endmacro %}}\n"
    )
    spec = tokenizer.spec | {"chat_template": date_macro + (tokenizer.chat_template or "")}
    template = chat.Template(from_spec(spec, "the chat template"))
    try:
        without_system = go_message_loop(template, False, bos)
    except chat.Unusable:
        return None
    try:
        with_system = go_message_loop(template, True, bos)
        removals = go_removals(template, "system")
    # A Go template cannot raise an error, so this invalid call makes it fail with these words in the message.
    except chat.Unusable:
        with_system = '{{ call "this model takes no system message" }}\n'
        removals = ""
    if not (with_system and without_system):
        return None
    code = "{{ if .System }}{{ $text := .System }}\n" + removals + "{{ $system := $text }}\n" + with_system
    code += "{{ else }}\n" + without_system + "{{ end }}"
    return code.replace("}}\n{{", "}}\n{{-")  # the dash tells Go that the line end before it is not text
