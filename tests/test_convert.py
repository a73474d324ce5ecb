import json
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from support import ARCHITECTURES, prose, random_model, refused, run, train, write

import pretrained
from gptkiln.common import storage
from gptkiln.corpus import tokenizer as tokenizers
from gptkiln.weights import checkpoint, export_gguf, families
from gptkiln.weights.tokenizer_export import tokenizer_json

TEXT = "The old king didn't see  the café's door in 1984.\n\n A"


@pytest.fixture
def bpe():
    return tokenizers.train_bpe([prose(100)], 330)


@pytest.fixture
def char():
    return tokenizers.from_chars(sorted(set(prose(100))), with_eot=False)


def save_random(architecture, tokenizer):
    model = random_model(architecture, vocab_size=tokenizer.vocab_size + 7, block_size=96)
    checkpoint.save(Path("model.pt"), model, tokenizer, {"step": 12, "val_loss": 1.2345})
    return model


def greedy(model, prompt, count=16):
    return run(
        "sample", "--model", model, "--prompt", prompt, "--temperature", 0, "--max_new_tokens", count, "--device", "cpu"
    ).stdout[:-1]


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [(name, "bpe") for name in ARCHITECTURES if name not in ("smol", "speedrun")]
    + [("default", "char"), ("gpt2", "char"), ("default", "gpt2")],
)
def test_transformers_runs_an_export_and_importing_it_again_keeps_the_logits(architecture, kind, request):
    tokenizer = request.getfixturevalue(kind)
    model = save_random(architecture, tokenizer)
    assert run("convert", "model.pt", "--to", "hf", "--out", "hf").stderr == ""
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained("hf", output_loading_info=True)
    assert not any(loading.values())
    their_tokenizer = transformers.AutoTokenizer.from_pretrained("hf")
    ids = their_tokenizer(TEXT, return_tensors="pt").input_ids
    assert ids[0].tolist() == tokenizer.encode(TEXT)
    assert kind == "char" or their_tokenizer.encode("<|endoftext|>") == tokenizer.encode("<|endoftext|>")
    logits = model(ids)[0][..., : tokenizer.vocab_size]
    torch.testing.assert_close(theirs(ids).logits, logits, atol=1e-4, rtol=0)
    written = their_tokenizer.decode(
        theirs.generate(ids, max_new_tokens=16, do_sample=False)[0], skip_special_tokens=True
    )
    assert written.rstrip("\ufffd") == greedy("model.pt", TEXT).rstrip("\ufffd")
    again = pretrained.load("hf")
    torch.testing.assert_close(again.model(torch.device("cpu"))(ids)[0], logits)
    assert again.tokenizer.fingerprint == tokenizer.fingerprint and "| 1.2345 |" in Path("hf/README.md").read_text()


def test_what_cannot_be_exported_is_named_and_nothing_is_written(bpe, char):
    for architecture, tokenizer, to, words in [
        ("smol", bpe, "gguf", "norm=rmsnorm and mlp=swiglu"),
        ("relu2", bpe, "gguf", "mlp=relu2"),
        ("default", char, "gguf", "char tokenizer"),
    ]:
        save_random(architecture, tokenizer)
        assert words in refused("convert", "model.pt", "--to", to, "--out", "x")
        assert not Path("x").exists()


def test_an_export_replaces_its_own_files_and_no_others(trained):
    notes = write("hf/notes.txt", "mine")
    for _ in range(2):
        run("convert", trained, "--to", "hf", "--out", "hf")
        run("convert", trained, "--to", "gguf", "--out", "m.gguf")
    card = write("hf/README.md", "my own words")
    assert "README.md" in refused("convert", trained, "--to", "hf", "--out", "hf")
    assert "not written by an export" in refused("convert", trained, "--to", "gguf", "--out", notes)
    assert (notes.read_text(), card.read_text()) == ("mine", "my own words")


def test_a_gguf_holds_the_weights_under_llama_cpps_names(bpe):
    model = save_random("default", bpe)
    run("convert", "model.pt", "--to", "gguf", "--out", "m.gguf")
    reader = gguf.GGUFReader("m.gguf")
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    assert reader.fields["general.architecture"].contents() == "qwen3" and len(tensors) == len(model.state_dict())
    assert torch.equal(tensors["blk.1.attn_q.weight"], model.blocks[1].attn.q.weight)


def llama_cpp(program, *arguments):
    if not shutil.which(program):
        pytest.skip("llama.cpp is not on PATH; `make llama-check` installs it")
    line = [program, "-m", "m.gguf", "-p", TEXT, *arguments]
    return subprocess.run(line, capture_output=True, stdin=subprocess.DEVNULL, check=True, timeout=100).stdout.decode()


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", ["bpe", "gpt2"])
@pytest.mark.parametrize(
    "recipe",
    [["--n_kv_head", 1], ["--preset", "gpt2"], ["--preset", "llama-90m", "--n_kv_head", 1]],
    ids=["default", "gpt2", "llama"],
)
def test_llama_cpp_gives_the_same_ids_and_greedy_text(kind, recipe):
    if not shutil.which("llama-completion"):
        pytest.skip("llama.cpp is not on PATH; `make llama-check` installs it")
    run("prepare", write("a.txt", prose(600)), "--tokenizer", kind)
    shape = ["--n_embed", 64, "--block_size", 64, "--target_batch", 4, "--learning_rate", 4e-3, "--max_iters", 60]
    train("a", "out", *recipe, *shape)
    run("convert", "out", "--to", "gguf", "--out", "m.gguf")
    assert json.loads(llama_cpp("llama-tokenize", "--ids")) == pretrained.load("out").tokenizer.encode(TEXT)
    theirs = llama_cpp(
        "llama-completion", "-n", "24", "--temp", "0", "-no-cnv", "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    )
    assert theirs.rstrip("\n") == greedy("out", TEXT, 24).rstrip("\n")


@pytest.mark.llama_cpp
@pytest.mark.parametrize("steps", export_gguf.LLAMA_CPP_SPLITS, ids=export_gguf.LLAMA_CPP_SPLITS.values())
def test_llama_cpp_cuts_words_as_each_known_tokenizer_does(bpe, steps):
    content = tokenizer_json(bpe)
    content["pre_tokenizer"] = by_bytes = content["pre_tokenizer"]["pretokenizers"][-1] | {"use_regex": True}
    if steps[0] == "Digits":
        content["pre_tokenizer"] = {
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, by_bytes],
        }
    elif len(steps) == 2:
        split = {"type": "Split", "pattern": {"Regex": steps[0]}, "behavior": "Isolated", "invert": False}
        content["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, by_bytes | {"use_regex": False}]}
    tokenizer = tokenizers.from_spec({"kind": "hf", "name": "x", "eot": bpe.eot, "json": content}, "test")
    save_random("default", tokenizer)
    run("convert", "model.pt", "--to", "gguf", "--out", "m.gguf")
    assert json.loads(llama_cpp("llama-tokenize", "--ids")) == tokenizer.encode(TEXT)


def test_a_llama_that_transformers_would_refuse_is_exported_with_its_own_code(bpe):
    model = random_model("llama", vocab_size=bpe.vocab_size, n_embed=30, head_size=8)
    with pytest.raises(Exception, match="multiple of the number of attention heads"):
        transformers.LlamaConfig(**families.config_for(model.config))
    checkpoint.save(Path("model.pt"), model, bpe, {})
    assert "not a multiple" in run("convert", "model.pt", "--to", "hf", "--out", "x").stderr
    assert Path("x/model.py").exists()


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    "family",
    [
        dict(qkv_bias=True),
        dict(rope_scaling=(8.0, 0.3, 4.0, 48)),
        dict(sliding_window=80),
        dict(layers_without_rope=(3,), n_layer=4, tie_embeddings=True),
    ],
    ids=["qwen2", "llama3", "mistral", "smollm3"],
)
def test_llama_cpp_gives_each_familys_greedy_text(bpe, family):
    """A random model's text depends on every detail, where a trained one would write the same without its RoPE."""
    model = random_model("llama", vocab_size=bpe.vocab_size, block_size=96, n_embed=64, bias=False, **family)
    printable = torch.tensor([bool(token) and token.isascii() and token.decode().isprintable() for token in bpe.tokens])
    model.head.weight.data[~printable] *= 0.01
    checkpoint.save(Path("model.pt"), model, bpe, {})
    run("convert", "model.pt", "--to", "gguf", "--out", "m.gguf")
    theirs = llama_cpp(
        "llama-completion", "-n", "24", "--temp", "0", "-no-cnv", "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    )
    assert theirs.rstrip("\n") == greedy("model.pt", TEXT, 24)


@pytest.mark.parametrize(("quantize", "error"), [("f16", 1e-3), ("bf16", 5e-3), ("q8_0", 1e-2)])
def test_a_quantised_gguf_is_near_the_weights_and_an_export_replaces_it(bpe, quantize, error):
    weight = save_random("default", bpe).blocks[1].attn.q.weight
    for _ in range(2):
        run("convert", "model.pt", "--to", "gguf", "--out", "m.gguf", "--quantize", quantize)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader("m.gguf").tensors}
    stored = tensors["blk.1.attn_q.weight"]
    assert (stored.tensor_type.name, tensors["output_norm.weight"].tensor_type.name) == (quantize.upper(), "F32")
    assert (torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)) - weight).norm() < error * weight.norm()


@pytest.mark.parametrize(("to", "out", "lock"), [("gguf", "m.gguf", "m.gguf"), ("hf", "x", f"x/{checkpoint.MANIFEST}")])
def test_a_second_export_to_one_place_is_a_message_and_no_lock_is_left(trained, to, out, lock):
    with storage.exporting_to(Path(lock)):
        assert f"another export is writing {out}" in refused("convert", trained, "--to", to, "--out", out)
    run("convert", trained, "--to", to, "--out", out)
    assert not list(Path().rglob("*.lock"))


def test_the_next_export_removes_what_a_killed_one_left(trained):
    for folder in (".gptkiln-partial", ".gptkiln-k3x9"):
        write(f"x/{folder}/model.safetensors", "half")
    run("convert", trained, "--to", "hf", "--out", "x")
    assert [path.name for path in Path("x").glob(".*")] == [checkpoint.MANIFEST]
