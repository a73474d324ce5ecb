"""A loaded model gets a dtype in which it is the same model: in training, as a teacher, in sampling and in exports."""

import json
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from hf_model_support import VOCABULARY, chat_tokenizer
from support import assert_same_run, losses, prose, refused, run, write

import pretrained
from gptkiln.device import runtime
from gptkiln.device.distributed import Ranks
from gptkiln.inference import lm
from gptkiln.planning import precision
from gptkiln.weights import checkpoint, dtype_trial, loading

RUN = ["--device", "cpu", "--block_size", 16, "--batch_size", 2, "--log_interval", 1, "--sample_tokens", 0]
CPU = torch.device("cpu")


def publish(folder, key_bias=0.0, mlp_scale=1.0, dtype=torch.bfloat16, more_tokens=()):
    """Saves a tiny model. A bias that all keys share changes nothing in float32, but makes every score very large."""
    torch.manual_seed(0)
    shape = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.GPTNeoXConfig(**shape, vocab_size=VOCABULARY + len(more_tokens), initializer_range=0.2)
    model = transformers.GPTNeoXForCausalLM(config)
    for layer in model.gpt_neox.layers:
        layer.attention.query_key_value.bias.data.view(2, 3, 16)[:, 1, 8:] = key_bias  # RoPE leaves these channels
        layer.mlp.dense_4h_to_h.weight.data *= mlp_scale
    model.to(dtype).save_pretrained(folder)
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(list(more_tokens))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    ordinary = publish(folder / "ordinary")
    run("prepare", write(folder / "a.txt", prose(100)), "--tokenizer", ordinary, "--out", folder / "data")
    sharp = publish(folder / "sharp", key_bias=8192.0, dtype=torch.float16)
    return SimpleNamespace(ordinary=ordinary, sharp=sharp, line=[*RUN, "--data", folder / "data", "--max_iters", 2])


@pytest.fixture(autouse=True)
def native_bfloat16(monkeypatch):
    monkeypatch.setattr(runtime, "has_native_bf16", lambda device: True)


def dtype_of(folder):
    return json.loads(Path(folder, "config.json").read_text())["dtype"]


@pytest.mark.parametrize("how", [[], ["--lora_rank", 2]], ids=["every weight", "lora"])
def test_a_model_with_very_large_attention_scores_trains_in_float32_unless_the_flag_says_otherwise(models, how):
    line = [*models.line, "--init_from", models.sharp, *how]
    assert "training in float32, since this model predicts differently in bfloat16" in run("train", *line).stderr
    run("train", *line, "--dtype", "float32", "--out_dir", "exact")
    assert_same_run("out", "exact")
    run("train", *line, "--dtype", "bfloat16", "--out_dir", "rounded")
    assert dtype_of("rounded") == "bfloat16"
    assert dict(losses("rounded")) != pytest.approx(dict(losses("exact")), abs=0.01)


@pytest.mark.parametrize(("name", "dtype"), [("ordinary", "bfloat16"), ("sharp", "float32")])
def test_a_resumed_run_keeps_its_dtype_whatever_a_trial_would_now_say(models, name, dtype, monkeypatch):
    run("train", *models.line, "--init_from", getattr(models, name))
    assert dtype_of("out") == dtype
    monkeypatch.setattr(dtype_trial, "MAX_LOGIT_ERROR", -1 if dtype == "bfloat16" else 1e9)
    for steps in (3, 4):
        run("train", "--resume", "--max_iters", steps)
        assert dtype_of("out") == dtype


@pytest.mark.parametrize(("name", "dtype"), [("ordinary", "bfloat16"), ("sharp", "float32")])
def test_a_run_that_moves_to_a_machine_with_bfloat16_is_tried_there(models, name, dtype, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "has_native_bf16", lambda device: False)
        run("train", *models.line, "--init_from", getattr(models, name))
    run("train", "--resume", "--max_iters", 3)
    assert dtype_of("out") == dtype


@pytest.mark.parametrize(
    ("edit", "offered", "chosen", "words"),
    [
        ({"key_bias": 768.0}, [torch.bfloat16, torch.float16], torch.float16, "predicts differently in bfloat16"),
        ({"mlp_scale": 1e5}, [torch.float16], torch.float32, "overflows in float16"),
    ],
)
def test_float16_is_used_where_it_gives_the_same_model(edit, offered, chosen, words, monkeypatch, capsys):
    monkeypatch.setattr(precision, "fast_dtypes", lambda device: offered)  # as on a GPU
    assert precision.dtype_by_trial(loading.load(publish("hf", **edit)), CPU, False, Ranks()) == chosen
    assert words in capsys.readouterr().err


def test_a_trial_holds_at_most_one_block_of_the_model_at_a_time(models, monkeypatch):
    saved = loading.load(models.ordinary)
    fetch = checkpoint.FetchWeight.forward
    alive = weakref.WeakValueDictionary()
    held_together = []

    def counting(self, placeholder):
        alive[self.name] = weight = fetch(self, placeholder)
        held_together.append({name.split(".")[1] for name in alive if name.startswith("blocks.")})
        return weight

    monkeypatch.setattr(checkpoint.FetchWeight, "forward", counting)
    dtype_trial.problem_in_training(saved, CPU, torch.bfloat16, is_frozen=True)
    assert {"0"} in held_together and {"1"} in held_together and {"0", "1"} not in held_together


def test_a_teacher_that_bfloat16_would_change_teaches_in_float32(models):
    line = [*models.line, "--init_from", models.ordinary, "--teacher", models.sharp, "--max_iters", 1]
    assert "the teacher runs in float32" in run("train", *line).stderr
    assert dtype_of("out") == "bfloat16"
    assert losses("out")[0][1] < 0.005  # in float32, the teacher and the student are the same function
    run("train", *line, "--dtype", "bfloat16", "--out_dir", "rounded")
    assert losses("rounded")[0][1] > 0.05


def test_a_teacher_in_float32_stays_so_on_resuming(models):
    line = [*models.line, "--init_from", models.ordinary, "--teacher", models.sharp]
    run("train", *line, "--save_interval", 1, "--keep_checkpoints", 2)
    run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000001.pt", "--out_dir", "again")
    assert_same_run("out", "again")


def test_a_teacher_with_two_more_tokens_than_the_student_teaches_it_the_others(models):
    line = [*models.line, "--init_from", models.ordinary, "--dtype", "float32", "--max_iters", 1]
    teacher = publish("teacher", more_tokens=["<think>", "</think>"])
    model = transformers.AutoModelForCausalLM.from_pretrained(models.ordinary)
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    model.save_pretrained(teacher)
    run("train", *line, "--teacher", teacher)
    assert losses("out")[0][1] == pytest.approx(0, abs=1e-6)


def test_a_teacher_with_another_vocabulary_is_refused_without_advice_that_the_student_would_refuse(models, trained):
    message = refused("train", *models.line, "--init_from", models.ordinary, "--teacher", trained)
    assert message.endswith(f"choose one whose vocabulary starts with the student's {VOCABULARY} tokens")


def test_sampling_leaves_bfloat16_only_for_a_model_that_it_changes(models, monkeypatch, capsys):
    monkeypatch.setattr(lm, "automatic_dtype", lambda saved, device: torch.bfloat16)  # as on a GPU

    def built_in(name, dtype):
        return pretrained.load(name, "cpu", dtype).model().embed.weight.dtype

    assert built_in(models.ordinary, "auto") == built_in(models.sharp, "bfloat16") == torch.bfloat16
    assert built_in(models.sharp, "auto") == torch.float32
    assert "running in float32, since this model predicts differently" in capsys.readouterr().err
    monkeypatch.setattr(lm.memory, "total_memory", lambda device: 1000)
    assert built_in(models.sharp, "auto") == torch.bfloat16
    assert "--device cpu runs it in float32" in capsys.readouterr().err


def test_an_export_leaves_its_published_dtype_only_if_that_changes_the_model(models):
    run("convert", models.ordinary, "--to", "hf", "--out", "ordinary")
    notices = run("convert", models.sharp, "--to", "hf", "--out", "sharp").stderr
    assert "writing f32, since this model predicts differently in float16" in notices
    run("convert", models.sharp, "--to", "hf", "--out", "asked", "--quantize", "f16")
    assert [dtype_of(name) for name in ("ordinary", "sharp", "asked")] == ["bfloat16", "float32", "float16"]


def test_a_model_that_is_sure_of_its_next_token_does_not_hide_its_error():
    expected = torch.randn(20, 50, generator=torch.Generator().manual_seed(0))
    expected[:, 0] = 30
    assert dtype_trial.difference(expected + 5, expected, torch.float16) is None  # the same probabilities
    assert dtype_trial.difference(expected + 0.3 * (-1) ** torch.arange(50), expected, torch.float16)


def test_a_parameter_that_the_saved_model_lacks_does_not_stop_the_trial(trained):
    saved = loading.load(trained)
    del saved.weights["final_norm.weight"]
    assert dtype_trial.problem_in_training(saved, CPU, torch.bfloat16, is_frozen=False) is None
