import copy
import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, TINY, losses, prose, refused, rows, run, train, write

from config import GPTConfig, TrainingConfig
from gptkiln.common import flags
from gptkiln.common.options import TrainOptions
from gptkiln.device.distributed import Ranks
from gptkiln.planning import presets, rules
from gptkiln.training.driver import plan_run


def parse(line):
    return flags.parse(line.split(), "", TrainOptions, GPTConfig, TrainingConfig)


def planned(line, ranks=1):
    given = parse(f"--dry_run --device cpu {line}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ranks, "minimum", lambda self, *values: list(values))
        plan = plan_run(given, Ranks(0, ranks))
    return vars(plan.model_config) | vars(plan.cfg)


def test_flags_take_every_usual_spelling():
    line = "--n-layer 3 --max_iters=1e4 --compile=False --bias --learning_rate=1 --optimizer AdamW --out_dir a-b=c"
    assert parse(line) == dict(
        n_layer=3, max_iters=10_000, compile=False, bias=True, learning_rate=1.0, optimizer="adamw", out_dir="a-b=c"
    )


def test_other_trainers_flags_mean_ours():
    theirs = (
        "--max_lr 1 --steps 2 --seq_len 3 --embed_dim 4 --num_heads 5 --num_layers 6 --grad_micro_steps 7 --total_bs 8 "
    )
    theirs += "--print_every 9 --checkpoint_every 10 --model_dir m --dataset d "
    theirs += "--model_name 0.25B --faster_path"
    ours = "--learning_rate 1 --max_iters 2 --block_size 3 --n_embd 4 --n_head 5 --n_layer 6 "
    ours += "--gradient_accumulation_steps 7 "
    ours += "--target_batch 8 --log_interval 9 --save_interval 10 --out_dir m --data d --preset 0.25B --compile"
    assert parse(theirs) == parse(ours)
    assert "does nothing" in run("train", "--dry_run", "--switch_iters", 5).stderr


def test_every_field_has_a_flag_and_help_and_every_preset_is_listed():
    text = run("train", "--help").stdout
    for field in dataclasses.fields(GPTConfig) + dataclasses.fields(TrainingConfig):
        assert f"--{field.name}" in text
        assert re.search(rf"^    {field.name}: .*  # \w", (ROOT / "config.py").read_text(), re.MULTILINE)
    assert all(name in text for name in presets.PRESETS) and "transformer blocks (default: 8; 4 on a CPU)" in text


@pytest.mark.parametrize("script", ["prepare", "train", "sweep", "sample", "eval", "convert", "plot"])
def test_help_does_not_import_torch(script):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / f"{script}.py", "--help"], capture_output=True, text=True
    )
    assert f"python {script}.py" in result.stdout and "torch" not in result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--learning_rat 1", "did you mean --learning_rate"),
        ("--n_embed 30 --n_head 4", "not divisible"),
        ("--n_embed 6 --n_head 2", "even"),
        ("--max_iters 10 --warmup_iters 11", "--warmup_iters 11"),
        ("--max_iters 50 --warmup_iters 10 --qk_alpha 8", "--qk_alpha 8"),
        ("--target_batch 10", "does not divide"),
        ("--target_batch 2", "does not divide"),
        ("--target_batch 16 --gradient_accumulation_steps 2", "give one"),
        ("--min_lr 1", "above --learning_rate"),
        ("--max_iters 1.5", "whole number"),
        ("--learning_rate -1e-3", "0 or more"),
        ("--learning_rate nan", "a number"),
        ("--dropout 1", "below 1"),
        ("--norm batchnorm", "rmsnorm, layernorm"),
        ("--preset tinystory", "did you mean tinystories"),
        ("--device cuda:99", "not available"),
        ("--max_iters 5 --train_tokens 5", "only one"),
        ("--vocab_size 10", "--vocab_size is below"),
        ("--n_embed 65536 --n_layer 200", "make the model smaller"),
        ("config/train_gpt2.py", "--preset or --config"),
        ("--eval_only", "eval.py"),
        ("--lr 1", "did you mean --learning_rate"),
    ],
)
def test_a_mistake_is_a_message_and_nothing_is_written(data, line, words):
    assert words in refused("train", *TINY, "--data", data, *line.split())
    assert not Path("out").exists()


@pytest.mark.parametrize("warmup", [0, 4])
def test_a_warm_up_of_nothing_or_of_everything_is_a_sane_schedule(data, warmup):
    train(data, "out", "--max_iters", 4, "--warmup_iters", warmup, "--learning_rate=0.01")
    rates = [row["lr"] for row in rows("out")]
    assert rates == sorted(set(rates), reverse=not warmup) and 0 < min(rates) < max(rates) <= 0.01


def test_a_typo_in_a_config_file_is_a_message():
    assert "did you mean n_layer" in refused("train", "--config", write("c.json", '{"n_layers": 2}'))
    assert "c.toml, n_layer is 'two'" in refused("train", "--config", write("c.toml", 'n_layer = "two"'))


def test_the_order_is_defaults_presets_file_flags():
    write("c.toml", "\ufeffn_head = 2\r\nn_embd = 64\r\n")
    got = planned("--preset tinystories --preset cpu --config c.toml --n_embed 32")
    assert [got[name] for name in ("norm_eps", "dropout", "n_layer", "n_head", "n_embed")] == [1e-5, 0.2, 4, 2, 32]


def test_a_size_stacks_on_a_recipe_in_either_order():
    for line in ("--preset blockwise --model_name 0.25B", "--model_name 0.25B --preset blockwise"):
        got = planned(line + " --optimizer Lion")
        assert [got[name] for name in ("n_embed", "norm", "qk_alpha", "target_batch")] == [1024, "rmsnorm", 8, 150]
        assert [got[name] for name in ("beta1", "beta2", "weight_decay", "min_lr")] == [0.95, 0.98, 1.0, 3e-5]


def test_the_cpu_preset_applies_aloud_unless_turned_off():
    size, length = run("train", "--dry_run", "--device", "cpu", "--n_layer", 3).stderr.splitlines()
    assert size.startswith("no CUDA GPU in use, so the model is small: depth 3, width 128, context 128")
    assert length.endswith("--max_iters or --train_minutes makes it longer")
    assert planned("--preset none")["n_embed"] == 512


def test_a_text_too_short_to_learn_from_gets_a_warning_unless_the_length_was_chosen():
    run("prepare", write("poem.txt", prose(200)))
    line = ["--dry_run", "--device", "cpu"]
    result = run("train", *line)
    assert "will teach it little" in result.stderr
    result = run("train", *line, "--max_iters", 10**6, "--n_embed", 512)
    assert [notice.partition(":")[0] for notice in result.stderr.splitlines()] == [rules.MANY_EPOCHS_REASON]
    assert result.stdout.splitlines()[-1].startswith("memory:")  # no loss is predicted for text that repeats


def test_changing_one_number_changes_what_follows_from_it():
    got = planned("--preset tinystories --max_iters 300 --learning_rate 6e-3")
    assert (got["warmup_iters"], got["lr_decay_iters"], got["min_lr"]) == (10, 300, pytest.approx(6e-4))
    assert planned("--preset tinystories --min_lr 0 --warmup_iters 0")["min_lr"] == 0


def test_the_target_batch_derives_accumulation_from_the_micro_batch_and_the_ranks():
    assert [planned("--preset python-90m", ranks)["gradient_accumulation_steps"] for ranks in (1, 4)] == [32, 8]
    assert planned("--preset python-90m --gradient_accumulation_steps 1")["target_batch"] == 16


def test_a_runs_length_comes_from_its_size_its_data_or_a_budget(data):
    tiny = "--n_layer 1 --n_head 2 --n_embed 16 --mlp gelu --qk_norm False --block_size 16 --batch_size 4"
    in_block = 12 * 16 * 16 + 2 * 16
    assert planned(tiny)["max_iters"] == 400  # the cpu preset's cap
    tiny += " --preset none"
    assert planned(tiny)["max_iters"] == 20 * (in_block + 16 + 2 * 4096 * 16) // 64
    assert (
        planned(f"{tiny} --data {data}")["max_iters"]
        == 4 * json.loads((data / "meta.json").read_text())["train"]["tokens"] // 64
    )
    assert (
        planned(f"{tiny} --preset tinystories --gradient_accumulation_steps 1 --train_tokens 6400")["max_iters"] == 100
    )
    assert (
        planned(f"{tiny} --train_flops 1e10")["max_iters"]
        == 10**10 // (6 * (in_block + 4096 * 16) + 12 * 16 * 16) // 64
    )


def test_a_runs_config_repeats_it(data):
    train(data, "a", "--max_iters", 5, "--dropout", 0.1, "--seed", 5)
    run("train", "--config", "a/config.json", "--out_dir", "b")
    assert losses("a") == losses("b")


def count(layers, width, vocab, positions, mlp_matrices, hidden, tables):
    return (
        layers * (4 * width * width + mlp_matrices * width * hidden + 2 * width)
        + (tables * vocab + positions + 1) * width
    )


PARAMETERS = {
    "tinystories": count(8, 512, 4096, 512, 3, 1365, 1),  # 27.53M
    "python-90m": count(11, 768, 8192, 512, 3, 2304, 1),  # 91.0M
    "codeparrot": count(6, 384, 100_288, 256, 2, 1536, 2),
    "blockwise": 124_373_760,
    **{
        name: count(n, w, 50304, 1024, 2, 4 * w, 1)
        for name, n, w in [
            ("gpt2", 12, 768),
            ("gpt2-medium", 24, 1024),
            ("gpt2-large", 36, 1280),
            ("gpt2-xl", 48, 1600),
        ]
    },
    **{
        name: count(n, w, 50304, 0, 3, 4 * w, 2)
        for name, n, w in [
            ("90M", 2, 768),
            ("134M", 6, 768),
            ("0.23B", 16, 768),
            ("0.25B", 8, 1024),
            ("0.5B", 15, 1280),
            ("0.75B", 13, 1664),
            ("0.9B", 18, 1600),
        ]
    },
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_dry_run_counts_a_presets_parameters_and_writes_nothing(name):
    report = run("train", "--preset", name, "--dry_run").stdout
    assert re.search(rf"GPT +{PARAMETERS[name]:,} +{4 * PARAMETERS[name]:,}", report)
    assert all(word in report for word in ("FLOPs", "memory", "Chinchilla", "own corpus"))
    assert not any(Path().iterdir())


@pytest.mark.parametrize("name", presets.PRESETS)
def test_every_preset_learns_when_shrunk(data, name):
    shrunk = ["--max_iters", 30, "--eval_interval", 30, "--n_embed", 64, "--gradient_accumulation_steps", 1]
    train(data, "out", "--preset", name, *shrunk, "--head_start", False)
    assert rows("out")[-1]["val_loss"] < rows("out")[0]["loss"] - 0.2


def test_what_a_run_derived_follows_a_flag_that_changes_its_config(data):
    train(data, "a", "--max_iters", 2)
    changes = "--max_iters 5000 --batch_size 8 --learning_rate 1e-4"
    again, fresh = planned(f"--config a/config.json {changes}"), planned(f"{' '.join(TINY)} --data {data} {changes}")
    assert again | {"out_dir": "out"} == fresh
    assert planned("--config a/config.json --train_tokens 6400")["max_iters"] == 100
    write("edited.json", Path("a/config.json").read_text().replace('"warmup_iters": 0', '"warmup_iters": 1', 1))
    assert planned("--config edited.json")["warmup_iters"] == 1


def test_muons_rates_rise_with_the_batch_and_fall_with_the_length():
    scales = [
        planned(f"--n_embed 384 --batch_size {size} --max_iters {steps}")["rate_scale"]
        for size, steps in [(12, 9000), (12, 500), (48, 500)]
    ]
    assert scales == pytest.approx([18**-0.3, 1, 4**0.3])


@pytest.mark.parametrize(
    ("width", "steps", "times"), [(96, 1500, 2), (192, 1500, 2**0.5), (32, 1500, 2), (96, 500, 1), (768, 1500, 1)]
)
def test_a_narrow_model_gets_a_higher_rate_in_a_long_run(width, steps, times):
    narrow, wide = (planned(f"--n_embed {x} --batch_size 12 --max_iters {steps}")["rate_scale"] for x in (width, 384))
    assert narrow == pytest.approx(times * wide)


def test_the_width_does_not_raise_the_rate_on_a_text_that_repeats(data):
    line = f"--data {data} --block_size 16 --batch_size 64 --max_iters 1500"
    assert planned(f"{line} --n_embed 96")["rate_scale"] == planned(f"{line} --n_embed 384")["rate_scale"]


def test_the_width_does_not_raise_the_rate_of_fine_tuning(data):
    train(data, "a", "--max_iters", 2)
    tuning = planned(f"--init_from a --data {data} --batch_size 1 --block_size 2 --max_iters 1000")
    assert tuning["rate_scale"] == pytest.approx((2 / 1536) ** 0.3 * (500 / 1000) ** 0.3)


def test_a_value_may_begin_with_hyphens():
    assert parse("--wandb_project --- --wandb_run_name -a-b") == {"wandb_project": "---", "wandb_run_name": "-a-b"}


def test_planning_changes_nothing_that_was_asked(data):
    given = parse(f"--data {data} --device cpu --train_tokens 64000 --resume_from_checkpoint new --resume auto")
    before = copy.deepcopy(given)
    plan = plan_run(given, Ranks())
    assert given == before and plan.user_settings["train_tokens"] == 64000 and "max_iters" not in plan.user_settings
    assert (plan.cfg.max_iters, plan.cfg.train_tokens) == (31, None)
    with pytest.raises(TypeError):
        plan.user_settings["seed"] = 1


def test_the_version_is_a_flag_and_the_installed_commands_help_has_its_name(monkeypatch):
    assert re.fullmatch(r"gptkiln \d+\.\d+\.\d+\n", run("train", "--version").stdout)
    monkeypatch.setenv("GPTKILN_COMMAND", "train")
    text = run("train", "--help").stdout
    assert "gptkiln train --preset" in text and "python train.py" not in text
