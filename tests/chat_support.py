"""Made-up conversations, and chat templates written in the style of several model families."""

import json
import random

from support import write

LLAMA_3 = """{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{{- '<|start_header_id|>system<|end_header_id|>\\n\\nYear: ' + strftime_now('%Y') + '\\n\\n' }}
{{- (messages[0].content | trim if has_system else '') + '<|eot_id|>' }}
{%- for message in messages %}
    {%- if message.role == 'system' %}{% continue %}{% endif %}
    {{- '<|start_header_id|>' + message.role + '<|end_header_id|>\\n\\n' + message.content | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"""

QWEN_3 = """{%- set found = namespace(last_question=0) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set found.last_question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.role == 'assistant' %}
        {%- set parts = message.content.split('</think>') %}
        {%- set thought = parts[0].replace('<think>', '').strip() if parts | length > 1 else '' %}
        {%- generation %}
        {%- if loop.index0 > found.last_question %}{{ '<think>\\n' + thought + '\\n</think>\\n\\n' }}{% endif %}
        {{- parts[-1].lstrip('\\n') }}
        {%- endgeneration %}
    {%- else %}{{ message.content }}{% endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

MISTRAL = """{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}
{{- bos_token }}
{%- for message in turns %}
    {%- if (message.role == 'user') != loop.index0 is even %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {%- if message.role == 'user' %}
        {%- set system = messages[0].content + '\\n\\n' if loop.first and messages[0].role == 'system' else '' %}
        {{- '[INST] ' + system + message.content + '[/INST]' }}
    {%- else %}{{ ' ' + message.content | trim + eos_token }}{% endif %}
{%- endfor %}"""

WITH_TOOLS = """{%- if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
    {%- for call in message.tool_calls %}
        {{- 'CALL ' + call.function.name + call.function.arguments | tojson }}
    {%- else %}{{ message.content }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

OPENS_THINKING = """{%- for message in messages %}
    {%- if message.role == 'assistant' %}{{ 'Bot:' + message.content.split('</think>') | last + '<|im_end|>' }}
    {%- else %}{{ '<|im_start|>' + message.content }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Bot:<think>\\n' }}{% endif %}"""

ANIMALS = {"cat": "meow", "dog": "woof", "cow": "moo", "owl": "hoot"}


def turns(*contents, system=None):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def animal_chats(count, seed=0):
    rng, chats = random.Random(seed), []
    for _ in range(count):
        contents = []
        for animal in rng.choices(list(ANIMALS), k=rng.choice([1, 1, 2])):
            contents += [f"{rng.randrange(1900, 2000)}: {animal}?", f"It says {ANIMALS[animal]}."]
        chats.append(turns(*contents))
    return chats


def write_chats(path, chats):
    return write(path, "".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
