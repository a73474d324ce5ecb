"""What a tuned model keeps of the one that it started from: its precision, its sampling settings and its context."""

import json
import weakref
from pathlib import Path

import gguf
import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import prose, refused, run, stored, write
from test_pretrained import saved_by_transformers

import pretrained
from gptkiln.inference import lm
from gptkiln.weights import loading, lora

SAMPLING = dict(do_sample=True, temperature=0.6, top_k=20, top_p=0.95, repetition_penalty=1.05)
TUNING = ["--device", "cpu", "--block_size", 16, "--batch_size", 2, "--max_iters", 2, "--sample_tokens", 0]


def published(family="qwen3", **sampling):
    model, _ = saved_by_transformers(family)
    model.generation_config.update(**sampling)
    model.bfloat16().save_pretrained("hf")
    run("prepare", write("a.txt", prose(200)), "--tokenizer", "hf")


def gguf_fields(path):
    return {name.rpartition(".")[2]: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize("how", [[], ["--lora_rank", 2]], ids=["every weight", "lora"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_an_export_has_its_bases_precision_settings_and_context_after_resuming_and_tuning_again(family, how):
    published(family, **SAMPLING)
    run("train", *TUNING, *how, "--init_from", "hf", "--out_dir", "first")
    run("train", "--out_dir", "first", "--resume", "--max_iters", 3)
    run("train", *TUNING, *how, "--init_from", "first", "--block_size", 8, "--learning_rate", 0.1)
    assert run("convert", "out", "--to", "hf", "--out", "tuned").stderr == ""
    theirs, base = (transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto") for name in ("tuned", "hf"))
    assert {weight.dtype for weight in safetensors.torch.load_file("tuned/model.safetensors").values()} == {
        theirs.dtype
    }
    assert (theirs.dtype, theirs.config.max_position_embeddings) == (torch.bfloat16, 64)
    assert {name: getattr(theirs.generation_config, name) for name in SAMPLING} == SAMPLING
    assert family != "gpt2" or theirs.transformer.wpe.weight[16:].equal(base.transformer.wpe.weight[16:])

    run("convert", "out", "--to", "gguf", "--out", "m.gguf")
    fields = gguf_fields("m.gguf")
    assert (fields["file_type"], fields["context_length"]) == (gguf.LlamaFileType.MOSTLY_F16, 64)
    assert (fields["temp"], fields["top_k"], fields["penalty_repeat"]) == pytest.approx((0.6, 20, 1.05))
    assert "PARAMETER top_p 0.95\n" in Path("m.Modelfile").read_text()


def test_a_base_with_no_sampling_settings_is_given_none_and_our_own_model_gets_ours(trained):
    published()
    for model, temperature in (("hf", None), (trained, 0.8)):
        run("convert", model, "--to", "hf", "--out", "x")
        assert json.loads(Path("x/generation_config.json").read_text()).get("temperature") == temperature


def test_merging_rounds_once_what_peft_computes_in_float32():
    published()
    run("train", *TUNING, "--init_from", "hf", "--lora_rank", 2, "--learning_rate", 1e-2)
    run("convert", "out", "--to", "peft", "--out", "adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained("hf", dtype=torch.float32)
    expected = peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload().state_dict()
    for flags, dtype in ((["--quantize", "bf16"], torch.bfloat16), (["--quantize", "f32"], torch.float32)):
        run("convert", "out", "--to", "hf", "--out", "merged", *flags)
        for name, weight in safetensors.torch.load_file("merged/model.safetensors").items():
            torch.testing.assert_close(weight, expected[name][: len(weight)].to(dtype), atol=1e-6, rtol=0)


@pytest.mark.parametrize("to", ["hf", "gguf", "peft"])
def test_an_export_holds_only_a_few_of_the_bases_matrices_at_a_time(to, monkeypatch):
    """benchmarks/export_memory.py measures the memory itself. This counts the tensors that are alive."""
    published()
    run("train", *TUNING, "--init_from", "hf", "--lora_rank", 2)
    alive, counts, apply_change = [], [], lora.apply_change

    def counting(weight, change):
        alive[:] = [reference for reference in alive if reference() is not None] + [weakref.ref(weight)]
        counts.append(len(alive))
        return apply_change(weight, change)

    monkeypatch.setattr(lora, "apply_change", counting)
    run("convert", "out", "--to", to, "--out", "x")
    assert len(counts) >= 14 and max(counts) <= 3  # the model has 14


def test_a_weight_that_float16_cannot_hold_is_a_message():
    model, _ = saved_by_transformers("qwen3")
    model.lm_head.weight.data[5, 5] = 1e6
    model.bfloat16().save_pretrained("hf")
    assert "--quantize bf16" in refused("convert", "hf", "--to", "gguf", "--out", "m.gguf")
    assert not list(Path().glob("m.*"))
    run("convert", "hf", "--to", "gguf", "--out", "m.gguf", "--quantize", "bf16")


def block_weights(model):
    weights = loading.load(model).weights
    return torch.cat([weights[x].flatten().float() for x in sorted(weights) if x.endswith(("up.weight", "v.weight"))])


@pytest.mark.parametrize("has_sample", [True, False], ids=["", "as 0.3 saved it"])
@pytest.mark.parametrize(
    "how", [["--learning_rate", 1e-5], ["--lora_rank", 2, "--learning_rate", 2e-5]], ids=["all", "lora"]
)
def test_a_gentle_tune_is_exported_and_sampled_in_a_type_that_keeps_it(how, has_sample, monkeypatch):
    published()
    run("train", *TUNING, "--init_from", "hf", *how)
    if not has_sample:
        torch.save({name: x for name, x in stored("out/ckpt.pt").items() if name != "before_tuning"}, "out/ckpt.pt")
    tune = block_weights("out") - block_weights("hf")

    def kept(export):
        return ((block_weights(export) - block_weights("hf")) @ tune / tune.square().sum()).item()

    assert "writing f32" in run("convert", "out", "--to", "hf", "--out", "x").stderr and kept("x") > 0.99
    assert "warning" in run("convert", "out", "--to", "hf", "--out", "x", "--quantize", "bf16").stderr
    assert kept("x") < 0.5
    run("convert", "out", "--to", "gguf", "--out", "m.gguf")
    assert gguf_fields("m.gguf")["file_type"] == gguf.LlamaFileType.ALL_F32
    assert "warning" in run("convert", "out", "--to", "gguf", "--out", "m.gguf", "--quantize", "q8_0").stderr
    assert "rounds away" in run("sample", "--dtype", "bfloat16", "--max_new_tokens", 1).stderr

    monkeypatch.setattr(lm.runtime, "has_native_bf16", lambda device: True)
    monkeypatch.setattr(lm.memory, "total_memory", lambda device: 8e9)
    chosen = [lm.automatic_dtype(loading.load(name), torch.device("cuda")) for name in ("hf", "out")]
    assert chosen == [torch.bfloat16, torch.float32]


def test_logits_that_share_a_large_offset_stay_apart_in_bfloat16():
    """As in GPT-2, one channel is constant, and every row of the tied head reads it."""
    model, _ = saved_by_transformers("gpt2")
    model.transformer.ln_f.weight.data[0], model.transformer.ln_f.bias.data[0] = 0, 100
    model.transformer.wte.weight.data[:, 0] = -1
    model.save_pretrained("hf")
    ids = torch.randint(300, (8, 64), generator=torch.Generator().manual_seed(0))
    exact, narrow = (pretrained.load("hf", "cpu", dtype).model() for dtype in ("float32", "bfloat16"))
    with torch.no_grad():
        expected, found = exact(ids)[0], narrow(ids)[0]
    assert expected.max() < -90 and (found - expected).std() < 0.05
    assert (found.argmax(-1) == expected.argmax(-1)).float().mean() > 0.93
    assert narrow.embed.weight.equal(exact.embed.weight.bfloat16()) and narrow.head.weight is narrow.embed.weight
