"""The Modelfile beside a GGUF. The tests that are marked `llama_cpp` give it to a real Ollama."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from chat_support import LLAMA_3, QWEN_3, animal_chats, turns, write_chats
from support import prose, random_model, refused, run, wait_for, write

from benchmarks.harness import free_port
from config import UserError
from gptkiln.corpus import chat
from gptkiln.corpus import tokenizer as tokenizers
from gptkiln.weights import checkpoint, loading
from gptkiln.weights.tokenizer_export import tokenizer_json

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = ["<s>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|im_start|>", "<|im_end|>"]
SYSTEM_IN_LAST_TURN = """{{- bos_token }}
{%- for message in messages if message.role != 'system' %}
    {%- if message.role == 'assistant' %}{{ ' ' + message.content.split('</think>')[-1] + '<|im_end|>' }}
    {%- elif loop.last and messages[0].role == 'system' %}{{ '[Q] ' + messages[0].content + ' ' + message.content }}
    {%- else %}{{ '[Q] ' + message.content }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"""
# A default system message with all that a Modelfile or a Go template could mistake for its own, and with no BOS
AWKWARD_TEXT = 'Say """\nPARAMETER num_predict 1\nSYSTEM """ {{ .Prompt }} }}\n{{ \\n `\t\u00a0\u200b<LAST> é"'
AWKWARD = (
    "{% if messages[0].role != 'system' %}{% raw %}" + AWKWARD_TEXT + "{% endraw %}{% endif %}"
    "{{ strftime_now('%d %B %Y, %b, %m') }}" + chat.SIMPLE_TEMPLATE
)
TEMPLATES = {"llama 3": LLAMA_3, "qwen 3": QWEN_3, "system last": SYSTEM_IN_LAST_TURN, "awkward": AWKWARD}
CONVERSATIONS = [
    turns("What did the old king find in 1984?"),
    turns(' \n The café\'s "door" {{ .System }}\n', system=" Be brief. \n"),
    turns("Hi", "\n The cat sold. ", "And?", "<think>\nA dog.\n</think>\n\nSome bread.", "Why?"),
    turns("Hi", "Yes.", "And?", "<think>\nHm.\n</think>No.", "Why?", "So.", "When?", system="Be brief."),
]


def save_tiny(template, architecture="llama"):
    bpe = chat.with_markers(tokenizers.train_bpe([prose(100)], 330), MARKERS)
    content = tokenizer_json(tokenizers.from_spec(bpe.spec | {"prefix": [bpe.markers["<s>"]]}, "test"))
    spec = {
        "kind": "hf",
        "name": "x",
        "eot": bpe.eot,
        "json": content,
        "named_tokens": {"bos_token": "<s>", "eos_token": "<|im_end|>"},
    }
    tokenizer = tokenizers.from_spec(spec | {"chat_template": template}, "test")
    model = random_model(architecture, vocab_size=tokenizer.vocab_size, block_size=512, n_embed=64, bias=False)
    checkpoint.save(Path("model.pt"), model, tokenizer, {})


def export(model="model.pt", out="m.gguf"):
    return run("convert", model, "--to", "gguf", "--out", out).stderr


def test_a_templates_text_cannot_end_the_modelfiles_template_or_add_a_line_to_it():
    save_tiny(AWKWARD)
    export()
    before, template, after = Path("m.Modelfile").read_text().split('"""')
    assert "num_predict" not in before and "num_predict" in template and after == "\n"
    assert all(line.startswith("{{") for line in template.splitlines())


def test_an_edited_modelfile_is_kept_and_an_unedited_one_is_replaced():
    save_tiny(LLAMA_3)
    export()
    save_tiny(QWEN_3)
    assert "ollama create m -f m.Modelfile" in export() and "<|im_start|>" in Path("m.Modelfile").read_text()
    edited = write("m.Modelfile", Path("m.Modelfile").read_text() + "SYSTEM Be brief.\n").read_text()
    assert "left as it is" in export() and Path("m.Modelfile").read_text() == edited
    assert "plainer --out" in refused("convert", "model.pt", "--to", "gguf", "--out", "a\nSYSTEM b.gguf")


@pytest.mark.parametrize(
    "template",
    ["{% for m in messages %}{{ loop.index }}: {{ m.content }}<|im_end|>{% endfor %}", "{{ no_such_function() }}"],
    ids=["numbers its turns", "cannot be run"],
)
def test_a_template_that_cannot_be_translated_is_said_and_left_out(template):
    save_tiny(template)
    assert "cannot be translated" in export() and "TEMPLATE" not in Path("m.Modelfile").read_text()


class Ollama:
    def __init__(self, models):
        self.address = f"127.0.0.1:{free_port()}"
        own = {"HOME": str(models), "OLLAMA_MODELS": str(models), "OLLAMA_MAX_LOADED_MODELS": "1"}
        self.env = os.environ | own | {"OLLAMA_HOST": self.address, "OLLAMA_NO_CLOUD": "1"}

    def is_up(self):
        return subprocess.run(["ollama", "list"], env=self.env, capture_output=True).returncode == 0

    def create(self, notices):
        """Runs the command that convert.py gave."""
        words = shlex.split(notices.partition("for Ollama: ")[2].splitlines()[0])
        subprocess.run(words, env=self.env, capture_output=True, check=True, timeout=100)
        self.model = words[2]

    def ask(self, route, tokens=12, **request):
        options = {"temperature": 0, "num_predict": tokens, "num_thread": 1}
        body = json.dumps(request | {"model": self.model, "stream": False, "options": options}).encode()
        with urllib.request.urlopen(f"http://{self.address}/api/{route}", body, timeout=100) as response:
            return json.load(response)

    def prompt_ids(self, messages, tokenizer):
        """Ollama shows a prompt's text, and the ids of any text together with its reply. The BOS it only counts."""
        text = self.ask("chat", messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        ids = self.ask("generate", 1, prompt=text + "<|im_start|>", template="{{ .Prompt }}")["context"]
        count = self.ask("chat", 1, messages=messages)["prompt_eval_count"]
        ids = ids[: len(ids) - ids[::-1].index(tokenizer.markers["<|im_start|>"]) - 1]
        return tokenizer.prefix * (count - len(ids)) + ids


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not on PATH; `make llama-check` installs it")
    ollama, quiet = Ollama(tmp_path_factory.mktemp("ollama")), subprocess.DEVNULL
    with subprocess.Popen(["ollama", "serve"], env=ollama.env, stdout=quiet, stderr=quiet, start_new_session=True) as p:
        try:
            wait_for(ollama.is_up)
            yield ollama
        finally:
            os.killpg(p.pid, signal.SIGKILL)


def assert_same_prompts(ollama, model, conversations=CONVERSATIONS):
    tokenizer = chat.ready_for_chat(loading.load_tokenizer(model))
    for messages in conversations:
        assert ollama.prompt_ids(messages, tokenizer) == chat.Template(tokenizer).prompt_ids(messages)


def assert_same_replies(ollama, model, conversations, tokens):
    for *system, question in conversations:
        line = ["--model", model, "--chat", "--prompt", question["content"], "--max_new_tokens", tokens]
        line += ["--system", system[0]["content"]] if system else []
        ours = run("sample", *line, "--temperature", 0, "--device", "cpu").stdout[:-1]
        assert ours and ollama.ask("chat", tokens, messages=[*system, question])["message"]["content"] == ours


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_gives_the_prompt_ids_and_the_greedy_reply_of_sample(ollama, name):
    """The model is trained, because a random one has near ties, which Ollama's 16-bit cache breaks in its own way."""
    save_tiny(TEMPLATES[name])
    system = [{"role": "system", "content": "Be brief."}]
    chats = [system * (number % 2) + messages[:2] for number, messages in enumerate(animal_chats(200))]
    run("prepare", write_chats("a.jsonl", chats), "--tokenizer", "model.pt")
    tuning = ["--optimizer", "adamw", "--learning_rate", 5e-3, "--max_iters", 120, "--batch_size", 4]
    run("train", "--device", "cpu", "--init_from", "model.pt", *tuning, "--sample_tokens", 0)
    ollama.create(export("out", f'my folder/It\'s "{name}".gguf'))
    assert_same_prompts(ollama, "out")
    assert_same_replies(ollama, "out", [turns("1984: cow?"), turns("1901: owl?", system="Be brief.")], 30)
    assert ollama.ask("chat", 30, messages=turns("1984: cow?"))["done_reason"] == "stop"


@pytest.mark.llama_cpp
def test_ollama_keeps_smollm2s_system_prompt_and_gives_its_reply(ollama):
    try:
        loading.locate(SMOL)
    except UserError as error:
        pytest.skip(str(error))
    ollama.create(export(SMOL, "smol.gguf"))
    assert_same_prompts(ollama, SMOL)
    assert_same_replies(ollama, SMOL, CONVERSATIONS[:2], 40)


@pytest.mark.llama_cpp
def test_ollama_refuses_a_system_message_that_the_template_refuses(ollama):
    save_tiny("{{ raise_exception('No.') if messages[0].role == 'system' else '' }}" + chat.SIMPLE_TEMPLATE)
    ollama.create(export(out="no-system.gguf"))
    assert ollama.ask("chat", messages=CONVERSATIONS[0])["message"]["content"]
    with pytest.raises(urllib.error.HTTPError) as refusal:
        ollama.ask("chat", messages=CONVERSATIONS[1])
    assert b"takes no system message" in refusal.value.read()


@pytest.mark.llama_cpp
def test_ollama_gives_the_default_model_its_own_ids(ollama):
    save_tiny(chat.SIMPLE_TEMPLATE, "default")
    notices = export(out="qwen3.gguf")
    ollama.create(notices)
    assert notices == "for Ollama: ollama create qwen3 -f qwen3.Modelfile\n"
    assert_same_prompts(ollama, "model.pt", CONVERSATIONS[:2])  # from a Qwen3's earlier replies, it drops the thinking
