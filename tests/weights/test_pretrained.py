import copy
import json
import os
import pickle
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers as hf_tokenizers
import torch
import transformers
from support import TINY, ids_in, message_of, prose, refused, rows, run, spawn, stored, write

import pretrained
from config import GPTConfig
from gptkiln.device.hf_model import HFConfig
from gptkiln.inference.generate import penalised
from gptkiln.weights import families, loading

CPU = torch.device("cpu")
LLAMA = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
)
# Of the four pairs of channels in a head, this leaves one alone, slows two fully, and slows one in part.
LLAMA_3_ROPE = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=0.3, high_freq_factor=4.0, original_max_position_embeddings=48
)
FAMILIES = {
    "gpt2": ("gpt2", dict(n_embd=32, n_layer=2, n_head=4, n_positions=64)),
    "gpt2-untied": (
        "gpt2",
        dict(
            n_embd=32,
            n_layer=1,
            n_head=2,
            n_positions=64,
            n_inner=40,
            activation_function="gelu",
            tie_word_embeddings=False,
        ),
    ),
    "llama": ("llama", LLAMA | dict(rope_theta=1234.0)),
    "llama-biased": ("llama", LLAMA | dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)),
    "qwen3": ("qwen3", LLAMA | dict(head_dim=16, rms_norm_eps=1e-3)),
    "qwen2": ("qwen2", LLAMA),
    "llama3": ("llama", LLAMA | dict(rope_scaling=LLAMA_3_ROPE, tie_word_embeddings=True)),
    "mistral": ("mistral", LLAMA | dict(sliding_window=None)),
    "mistral-window": ("mistral", LLAMA | dict(sliding_window=5)),
    "smollm3": ("smollm3", LLAMA | dict(num_hidden_layers=5, pad_token_id=None)),
}


def their_tokenizer(with_byte_fallback):
    """A byte-level BPE, or the kind that Llama 2 has: ▁ for a space, bytes as <0x..>, and <s> before a text."""
    inner = hf_tokenizers.Tokenizer(hf_tokenizers.models.BPE(byte_fallback=with_byte_fallback))
    if with_byte_fallback:
        inner.pre_tokenizer = hf_tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder = hf_tokenizers.decoders.Metaspace()
        inner.post_processor = hf_tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    else:
        inner.pre_tokenizer = hf_tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = hf_tokenizers.decoders.ByteLevel()
    alphabet = [] if with_byte_fallback else hf_tokenizers.pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(
        [prose(50)],
        hf_tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>"], initial_alphabet=alphabet),
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<s>")


def saved_by_transformers(name, folder="hf", **saving):
    family, settings = FAMILIES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=320, bos_token_id=0, eos_token_id=0, **copy.deepcopy(settings)
    )
    model, tokenizer = transformers.AutoModelForCausalLM.from_config(config).eval(), their_tokenizer(name == "llama")
    with torch.no_grad():
        for p in model.parameters():
            p.add_(torch.randn_like(p) * 0.2)
    model.save_pretrained(folder, **saving), tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_transformers_ids_logits_and_greedy_text(name):
    theirs, tokenizer = saved_by_transformers(name, max_shard_size="20KB" if name == "qwen3" else "1GB")
    saved, text = pretrained.load("hf"), "The cat sold some bread"
    ids = tokenizer(text, return_tensors="pt").input_ids
    assert saved.tokenizer.prefix + saved.tokenizer.encode(text) == ids[0].tolist()
    torch.testing.assert_close(saved.model(CPU)(ids)[0], theirs(ids).logits, atol=1e-4, rtol=0)
    run("convert", "hf", "--to", "hf", "--out", "exported")
    again, loading = transformers.AutoModelForCausalLM.from_pretrained("exported", output_loading_info=True)
    assert not any(loading.values())
    longer = ids.repeat(1, 64 // ids.size(1))
    torch.testing.assert_close(again(longer).logits, theirs(longer).logits[..., : len(tokenizer)], atol=1e-4, rtol=0)
    greedy = theirs.generate(ids, max_new_tokens=12, do_sample=False, suppress_tokens=list(range(len(tokenizer), 320)))
    ours = run(
        "sample", "--model", "hf", "--prompt", text, "--temperature", 0, "--max_new_tokens", 12, "--device", "cpu"
    ).stdout
    assert ours[:-1].rstrip("\ufffd") == tokenizer.decode(greedy[0], skip_special_tokens=True).rstrip("\ufffd")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("llama", {"model_type": "gemma99"}, "gemma99"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "rope_scaling"),
        ("llama", {"mlp_bias": True}, "lacks tensor model.layers.0.mlp.down_proj.bias"),
        ("llama", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("llama", {"num_hidden_layers": 1}, "unexpected tensor layers.1"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_what_cannot_be_reproduced_is_named(name, change, words):
    saved_by_transformers(name)
    write("hf/config.json", json.dumps(json.loads(Path("hf/config.json").read_text()) | change))
    assert words in refused("sample", "--model", "hf")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 99.0}}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"hidden_act": "relu"}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["sliding_attention"] * 2}),
    ],
)
def test_a_setting_that_model_py_lacks_sends_the_model_to_transformers(name, change, capsys):
    before, ids = saved_by_transformers(name)[0], torch.arange(40)[None]
    write("hf/config.json", json.dumps(json.loads(Path("hf/config.json").read_text()) | change))
    expected = transformers.AutoModelForCausalLM.from_pretrained("hf")(ids).logits
    torch.testing.assert_close(pretrained.load("hf").model()(ids)[0], expected)
    assert not torch.allclose(before(ids).logits, expected, atol=1e-3)


def test_truncated_weights_are_a_message():
    saved_by_transformers("gpt2")
    write("hf/model.safetensors", Path("hf/model.safetensors").read_bytes()[:-50])
    assert "cut short" in refused("sample", "--model", "hf")


def test_a_checkpoint_of_nanogpts_gives_the_same_logits():
    """nanoGPT's weights have transformers' names, and are not transposed."""
    theirs = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=3,
            n_embd=16,
            n_layer=1,
            n_head=2,
            n_positions=8,
            activation_function="gelu",
            initializer_range=0.5,
        )
    ).eval()
    weights = {
        f"_orig_mod.{name}": w.T if ".c_" in name and w.dim() == 2 else w for name, w in theirs.state_dict().items()
    }
    arguments = dict(n_layer=1, n_head=2, n_embd=16, block_size=8, bias=True, vocab_size=3, dropout=0.0)
    torch.save({"model": weights, "model_args": arguments, "iter_num": 5, "config": {"dataset": "abc"}}, "ckpt.pt")
    assert "meta.pkl" in refused("sample", "--model", "ckpt.pt")
    write("data/abc/meta.pkl", pickle.dumps({"itos": dict(enumerate("abc"))}))
    saved, ids = pretrained.load("ckpt.pt"), torch.tensor([[0, 2, 1, 1]])
    torch.testing.assert_close(saved.model(CPU)(ids)[0], theirs(ids).logits)
    assert saved.tokenizer.decode([2, 0]) == "ca"


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_fine_tuning_names_the_prepare_command_and_then_lowers_the_loss(name):
    saved_by_transformers(name, "my model")
    run("prepare", write("my text.txt", prose(300).encode("cp1252")), "--encoding", "cp1252", "--vocab_size", 300)
    line = ["--device", "cpu", "--init_from", "my model", "--block_size", 32, "--max_iters", 40, "--log_interval", 1]
    command = shlex.split(refused("train", *line).splitlines()[1])
    assert command[:7] == ["python", "prepare.py", "my text.txt", "--encoding", "cp1252", "--tokenizer", "my model"]
    run("prepare", *command[2:])
    assert json.loads(Path("data/my text/meta.json").read_text())["vocab_size"] == 300  # the old set is still there
    assert "--n_layer is 5" in refused("train", *line, "--n_layer", 5)
    assert name != "gpt2" or "--block_size is 65" in refused("train", *line, "--block_size", 65)
    run("train", *line)
    config = json.loads(Path("out/config.json").read_text())
    assert (config["optimizer"], config["learning_rate"], config["n_embed"], config["block_size"]) == (
        "adamw",
        1e-4,
        32,
        32,
    )
    before, after = (
        json.loads(run("eval", "--model", model, "--data", command[-1], "--stride", 32, "--json").stdout)["loss"]
        for model in ("my model", "out")
    )
    assert after < before - 0.05
    shutil.rmtree("my model")
    run("train", *line, "--resume", "auto", "--max_iters", 42)


def test_fine_tuning_a_run_starts_from_its_weights_and_leaves_it_alone(trained, data):
    before = stored(trained / "ckpt.pt")["model"]
    run("train", *TINY[:4], "--init_from", trained, "--data", data, "--max_iters", 2, "--log_interval", 1)
    assert rows("out")[0]["loss"] == pytest.approx(rows(trained)[-1]["val_loss"], abs=0.4)
    torch.testing.assert_close(stored(trained / "ckpt.pt")["model"], before, rtol=0, atol=0)


@pytest.mark.parametrize("family", families.ARCHITECTURES)
def test_keys_that_a_config_leaves_out_have_transformers_defaults(family):
    theirs = transformers.AutoConfig.for_model(family).to_dict()
    bare, whole = (GPTConfig(**families.settings_from(config)) for config in ({"model_type": family}, theirs))
    assert families.config_for(bare) == families.config_for(whole)


def test_bfloat16_weights_are_exported_as_bfloat16_and_the_config_says_so():
    saved_by_transformers("qwen3")[0].bfloat16().save_pretrained("hf")
    run("convert", "hf", "--to", "hf", "--out", "again")
    assert transformers.AutoModelForCausalLM.from_pretrained("again", dtype="auto").dtype == torch.bfloat16


@pytest.mark.parametrize("penalty", [1.8, 0.6])
def test_the_repetition_penalty_gives_transformers_text(penalty):
    theirs, tokenizer = saved_by_transformers("qwen3")
    ids, lm = tokenizer("The cat sold", return_tensors="pt").input_ids, pretrained.load("hf")
    padding = list(range(len(tokenizer), 320))
    written = theirs.generate(
        ids, max_new_tokens=50, do_sample=False, repetition_penalty=penalty, suppress_tokens=padding
    )
    plain, ours = (
        lm.generate("The cat sold", max_new_tokens=50, temperature=0, repetition_penalty=p) for p in (1, penalty)
    )
    expected = tokenizer.decode(written[0, ids.size(1) :], skip_special_tokens=True)
    assert plain != ours and ours.rstrip("\ufffd") == expected.rstrip("\ufffd")


def test_the_repetition_penalty_lowers_negative_logits_too_as_transformers_does():
    logits, ids = torch.tensor([[2.0, -2.0, 0.0, 1.0, -1.0]]), torch.tensor([[0, 1, 1, 2]])
    seen = torch.tensor([[True, True, True, False, False]])
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.5)(ids, logits.clone())
    assert torch.equal(penalised(logits, seen, 1.5), expected)


def test_a_rope_model_may_be_fine_tuned_at_a_longer_context(trained, data):
    line = ["--device", "cpu", "--init_from", trained, "--data", data, "--max_iters", 1, "--block_size", 64]
    assert "learn new positions: block_size 32 -> 64" in run("train", *line).stderr
    assert pretrained.load("out").config.block_size == 64


def test_other_trainers_checkpoints_are_named_with_what_can_be_read():
    torch.save({"model": {}, "model_args": {"dim": 288, "n_layers": 6}}, "stories.pt")
    torch.save({"model": {}, "config": GPTConfig(), "step": 5}, "model_00005.pt")
    write("stories.bin", bytes(range(200)))
    for name, words in (("stories.pt", "llama2.c"), ("stories.bin", "llama2.c"), ("model_00005.pt", "build-nanogpt")):
        assert words in (message := refused("sample", "--model", name)) and "Hugging Face folders" in message


class GatedHub(BaseHTTPRequestHandler):
    """As on the hub, anyone may list a gated model's files, and not fetch them."""

    def do_GET(self):
        file = {"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}
        model = {"id": "owner/gated", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
        body = json.dumps([file] if "/tree/" in self.path else model).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()


def test_a_gated_model_says_to_accept_its_licence_and_log_in(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        message = message_of(spawn("sample", "--model", "owner/gated", env=env))
        server.shutdown()
    assert "licence" in message and "huggingface.co/owner/gated" in message and "hf auth login" in message


def test_special_tokens_that_only_the_older_file_names_are_in_a_chat_prompt():
    _, tokenizer = saved_by_transformers("llama")
    start, end = tokenizer.convert_ids_to_tokens(0), tokenizer.eos_token
    template = "{{ bos_token }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    write("hf/tokenizer_config.json", json.dumps(settings))
    write("hf/special_tokens_map.json", json.dumps({"bos_token": {"content": start}, "eos_token": end}))
    said = [{"role": "user", "content": "The cat"}]
    expected = transformers.AutoTokenizer.from_pretrained("hf").apply_chat_template(said, return_dict=False)
    assert pretrained.load("hf").chat_prompt(said) == expected and expected[0] == 0


def test_a_mistral_with_layer_types_is_not_taken_for_a_plain_one():
    saved_by_transformers("mistral")
    config = json.loads(Path("hf/config.json").read_text())
    write(
        "hf/config.json",
        json.dumps(
            config | {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 8, "sliding_window": 4}
        ),
    )
    assert isinstance(loading.load("hf").config, HFConfig)
    assert type(pretrained.load("hf").model().whole) is type(transformers.AutoModelForCausalLM.from_pretrained("hf"))


def assert_loads_as(theirs):
    ids = torch.arange(20)[None]
    torch.testing.assert_close(pretrained.load("hf").model(CPU)(ids)[0], theirs(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_a_tied_model_may_store_its_one_table_as_the_head(name):
    theirs, _ = saved_by_transformers(name)
    weights = safetensors.torch.load_file("hf/model.safetensors")
    table = next(key for key in weights if key.endswith(("embed_tokens.weight", "wte.weight")))
    safetensors.torch.save_file({"lm_head.weight": weights.pop(table).clone()} | weights, "hf/new")
    os.replace("hf/new", "hf/model.safetensors")
    assert_loads_as(theirs)


def test_only_the_shards_in_the_index_are_read_and_a_stock_familys_own_code_is_ignored():
    theirs, _ = saved_by_transformers("qwen3", max_shard_size="20KB")
    safetensors.torch.save_file({"model.norm.weight": torch.zeros(32)}, "hf/model-00099-of-00099.safetensors")
    settings = json.loads(Path("hf/config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    write("hf/config.json", json.dumps(settings)), write("hf/own.py", "raise SystemExit")
    assert_loads_as(theirs)
    min(Path("hf").glob("model-*")).unlink()
    assert "is in the model's index" in refused("sample", "--model", "hf")


@pytest.mark.parametrize("in_normalizer", [False, True])
def test_a_tokenizer_that_puts_a_space_before_a_text_gives_a_long_one_its_own_ids(in_normalizer):
    theirs = their_tokenizer(with_byte_fallback=True)
    if in_normalizer:  # as Llama 2's own file has it
        steps = [hf_tokenizers.normalizers.Prepend("\u2581"), hf_tokenizers.normalizers.Replace(" ", "\u2581")]
        theirs.backend_tokenizer.normalizer = hf_tokenizers.normalizers.Sequence(steps)
    theirs.backend_tokenizer.save("tokenizer.json")
    text = prose(3000)
    run("prepare", write("a.txt", text), "--tokenizer", "tokenizer.json", "--val_fraction", 0)
    expected = theirs.backend_tokenizer.encode(text, add_special_tokens=False).ids
    assert ids_in("data/a", "train") == expected == loading.load_tokenizer("tokenizer.json").encode(text)
