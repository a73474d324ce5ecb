import json
import math
import os
import pty
import re
import shlex
import shutil
import subprocess
import termios
from functools import partial
from pathlib import Path

import pytest
import torch
from forked import fork, send_notices_to
from support import TINY, call, command_line, losses, message_of, prose, rows, run, state_for, stored, train, write
from torch.utils._python_dispatch import TorchDispatchMode

import dataset
import train as script
from dataset import Batch
from gptkiln.device import runtime
from model import GPT


def one_update(state):
    state.progress.step += 1
    ids = torch.randint(300, (2, state.cfg.target_batch, 16), device=state.runtime.device)
    return script.update(state, Batch(*ids))


def test_a_run_learns_and_leaves_the_files_of_a_run(trained):
    assert (trained / "training_log.csv").read_text().startswith("step,loss,norm,lr,tok_per_sec,val_loss,")
    assert rows(trained)[-1]["val_loss"] < rows(trained)[0]["loss"] - 3
    assert all((trained / name).exists() for name in ("config.json", "logs", "samples/000120.txt"))
    assert "training" in stored(trained / "latest.pt").keys() - stored(trained / "ckpt.pt").keys()
    assert {"lr_embed", "lr_ln", "lr_qk", "lr_vo", "lr_mlp", "param_norm", "tokens", "seconds"} <= rows(trained)[
        0
    ].keys()


def test_the_data_prepared_last_is_used_and_named():
    for name in ("b", "a", "b"):
        run("prepare", write(f"{name}.txt", prose(100)), "--tokenizer", "char")
        assert f"data/{name}" in run("train", *TINY, "--max_iters", 1).stderr


def test_every_interval_is_honoured_and_the_last_step_is_evaluated_and_saved(data):
    train(
        data,
        "out",
        *shlex.split("--max_iters 11 --log_interval 4 --eval_interval 5 --save_interval 3 --keep_checkpoints 3"),
    )
    assert [(row["step"], "val_loss" in row) for row in rows("out")] == [
        (4, False),
        (5, True),
        (8, False),
        (10, True),
        (11, True),
    ]
    assert [stored(path)["figures"]["step"] for path in sorted(Path("out/checkpoints").iterdir())] == [6, 9, 11]
    assert stored("out/latest.pt")["training"]["optimizer"]["embed.weight.count"] == 11


def test_ckpt_holds_the_best_model_and_latest_the_last(data, monkeypatch):
    scores = iter([3.0, 1.0, 2.0])
    monkeypatch.setattr("gptkiln.training.metrics.compute_eval_metrics", lambda state: {"val_loss": next(scores)})
    train(data, "out", "--max_iters", 3, "--eval_interval", 1)
    assert stored("out/ckpt.pt")["figures"] == {"step": 2, "tokens": 128, "val_loss": 1.0}
    assert stored("out/latest.pt")["figures"]["step"] == 3


@pytest.mark.parametrize("rule", ["muon", "adamw"])
def test_accumulation_equals_one_large_batch(data, rule):
    for size in (8, 4, 2):
        train(data, size, "--max_iters", 8, "--target_batch", 8, "--batch_size", size, "--optimizer", rule)
    for size in ("4", "2"):
        for column in ("loss", "norm"):
            assert [row[column] for row in rows(size)] == pytest.approx([row[column] for row in rows("8")], rel=1e-4)


def test_gradients_are_clipped_before_the_update(data, monkeypatch):
    state, seen = state_for(data, "--grad_clip", 0.01), []
    monkeypatch.setattr(
        state.optimizer,
        "step",
        lambda **_: seen.append(torch.cat([p.grad.flatten() for p in state.model.parameters()])),
    )
    assert one_update(state)[1] > 0.1
    assert seen[0].norm().item() == pytest.approx(0.01, rel=1e-3)


def test_measuring_changes_neither_the_training_losses_nor_itself(data):
    train(data, "a", "--max_iters", 6, "--dropout", 0.3)
    train(data, "b", "--max_iters", 6, "--dropout", 0.3, "--eval_interval", 1, "--eval_train", "--log_sharpness")
    assert losses("a") == losses("b") and rows("a")[-1]["val_loss"] == rows("b")[-1]["val_loss"]
    assert rows("b")[-1]["sharpness_qk"] > 0 and rows("b")[-1]["train_eval_loss"] > 0
    assert len({run("eval", "--model", "a", "--data", data).stdout for _ in range(2)}) == 1


def test_dropout_differs_from_step_to_step(data, monkeypatch):
    draws, real = [], script.update
    monkeypatch.setattr(script, "update", lambda *batch: (draws.append(torch.rand(1).item()), real(*batch))[1])
    train(data, "out", "--max_iters", 4)
    assert len(set(draws)) == 4


def test_a_tiny_dataset_trains_for_many_epochs():
    run("prepare", write("a.txt", prose(2)), "--tokenizer", "char", "--val_fraction", 0.3)
    train("a", "out", "--max_iters", 60)
    assert [step for step, _ in losses("out")] == list(range(1, 61))


def test_one_bad_gradient_is_skipped_and_training_goes_on(data, monkeypatch):
    real = script.update

    def update(state, batch):
        hook = state.model.head.weight.register_hook(lambda grad: grad * (math.nan if state.progress.step == 3 else 1))
        with hook:
            return real(state, batch)

    monkeypatch.setattr(script, "update", update)
    notices = train(data, "out", "--max_iters", 6, "--max_skipped", 2).stderr
    assert "warning: 1 of 6 updates were skipped" in notices and "1 of 6" in run("train", "--resume").stderr
    assert [math.isfinite(row["norm"]) for row in rows("out")] == [True, True, False, True, True, True]
    assert stored("out/latest.pt")["training"]["optimizer"]["embed.weight.count"] == 5


@pytest.mark.parametrize("intervals", [["--max_skipped", 3], ["--save_interval", 1], ["--eval_interval", 1]])
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(data, intervals):
    train(data, "out", "--max_iters", 4)
    result = call(
        "train", "--resume", "--max_iters", 60, "--learning_rate", "9e18", "--weight_decay", "1e3", *intervals
    )
    message = message_of(result)
    assert result.returncode == 3 and re.search(r"diverged at step \d", message)
    step = stored("out/latest.pt")["figures"]["step"]
    assert f"latest.pt, of step {step}" in message
    for name in ("out/latest.pt", "out/ckpt.pt"):
        assert math.isfinite(json.loads(run("eval", "--model", name, "--data", data, "--json").stdout)["loss"])


def fail_above(monkeypatch, sequences):
    real = GPT.forward

    def forward(model, ids, *more, **named):
        if len(ids) > sequences:
            torch.empty(2**60, dtype=torch.uint8)  # the allocator's own refusal
        return real(model, ids, *more, **named)

    monkeypatch.setattr(GPT, "forward", forward)


def test_out_of_memory_names_a_smaller_micro_batch_and_leaves_the_old_run_in_place(data, trained, monkeypatch):
    shutil.copytree(trained, "out")
    fail_above(monkeypatch, 6)
    message = message_of(call("train", *TINY, "--data", data, "--batch_size", 12))
    assert "--batch_size 6 --gradient_accumulation_steps 2" in message
    assert rows("out") == rows(trained) and not Path("out/previous").exists()


def test_batch_size_auto_finds_the_largest_that_fits_and_keeps_the_global_batch(data, monkeypatch):
    train(data, "whole", "--max_iters", 3, "--batch_size", 12)
    fail_above(monkeypatch, 5)
    train(data, "out", "--max_iters", 3, "--target_batch", 12, "--batch_size", "auto")
    config = json.loads(Path("out/config.json").read_text())
    assert (config["batch_size"], config["gradient_accumulation_steps"]) == (4, 3)
    assert dict(losses("out")) == pytest.approx(dict(losses("whole")), rel=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_training_follows_float32(data, dtype):
    train(data, "full", "--max_iters", 12)
    train(data, "out", "--max_iters", 12, "--dtype", dtype)
    assert losses("out") != losses("full") and dict(losses("out")) == pytest.approx(dict(losses("full")), rel=0.02)
    assert bool(stored("out/latest.pt")["training"]["scaler"]) == (dtype == "float16")


@pytest.mark.parametrize("more", [[], ["--preset", "gpt2", "--optimizer", "lion", "--loss_chunk", 24, "--recompute"]])
def test_a_step_compiles_as_whole_graphs_and_only_once(data, more, monkeypatch):
    real = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, **k: real(f, backend="aot_eager", fullgraph=True, dynamic=False))
    state = state_for(
        data, "--compile", "--dtype", "bfloat16", "--dropout", 0.1, "--gradient_accumulation_steps", 2, *more
    )
    assert state.runtime.compiled
    one_update(state)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(one_update(state)[0].isfinite() for _ in range(3))


COPY = torch.ops.aten.copy_.default  # which is how a value is meant to change devices


class OnlyOnDevice(TorchDispatchMode):
    """Fails where an operation mixes devices. Reading a value back fails by itself, since meta tensors have none."""

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1 or function is COPY, function
        return function(*arguments, **named or {})


@pytest.mark.parametrize("more", [[], ["--preset", "gpt2", "--loss_chunk", 0]])
def test_a_step_runs_on_the_meta_device_with_no_tensor_left_behind(data, more, monkeypatch):
    monkeypatch.setattr(runtime, "pick_device", lambda name: torch.device("meta"))
    monkeypatch.setattr("gptkiln.device.model_checks.check_model", lambda *_: True)  # which reads values
    # Fused AdamW has no meta kernel for a rate in a tensor. The null GPU's tests run it.
    state = state_for(data, "--gradient_accumulation_steps", 2, "--optimizer", "lion", *more)
    with OnlyOnDevice():
        results = [*one_update(state), *one_update(state)]
    assert all(
        t.is_meta
        for t in [
            *results,
            state.consecutive_skipped,
            *state.optimizer.named_state().values(),
            *state.model.parameters(),
        ]
    )


def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines(data):
    assert re.search(
        r"step 2/3: loss [\d.]+, lr \d+% of peak, [\d,]+ tokens/s, \S+ left\n",
        train(data, "out", "--max_iters", 3).stderr,
    )
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    on_terminal = partial(send_notices_to, os.ttyname(terminal))
    assert fork("train", *TINY, "--data", data, "--max_iters", 3, before=on_terminal).returncode == 0
    shown = os.read(screen, 4096).decode()
    assert re.search(r"\r3/3 .*loss .* tokens/s, \S+ left", shown) and "step 2/3" not in shown


@pytest.mark.parametrize("size", [4, 2, 1])
def test_the_loss_is_the_mean_over_the_targets_however_unevenly_micro_batches_hold_them(data, size):
    state = state_for(data, "--target_batch", 4, "--batch_size", size, "--init", "gpt2")
    inputs, targets = torch.randint(300, (2, 4, 16))
    targets[0], targets[1, 2:], state.progress.step = -1, -1, 1
    expected = torch.nn.functional.cross_entropy(
        state.model(inputs)[0].flatten(0, 1), targets.flatten(), ignore_index=-1
    )
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(expected, list(state.model.parameters())))
    torch.testing.assert_close(script.update(state, Batch(inputs, targets)), (expected, norm))


def test_compiling_is_announced_and_is_over_before_the_clock_starts(data, monkeypatch):
    events, real = [], torch.compile
    torch.compiler.reset()

    def backend(graph, inputs, options=None):
        events.append("compile")
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **named: real(function, backend=backend, **named))
    monkeypatch.setattr("gptkiln.training.clock.Clock.start", lambda clock: events.append("clock"))
    assert "compiling the model" in train(data, "out", "--max_iters", 4, "--n_layer", 3, "--compile").stderr
    assert events == ["compile"] * 3 + ["clock"]  # the test that it works, one block for all layers, and the loss


def test_a_run_starts_without_importing_the_compiler(data):
    line = command_line("train", *TINY, "--data", data, "--max_iters", 2)
    imported = subprocess.run(
        [line[0], "-X", "importtime", *line[1:]], capture_output=True, text=True, check=True
    ).stderr
    assert "torch.optim" in imported and "torch._dynamo" not in imported


def test_the_first_step_trains_on_the_first_rows_of_the_order(data, monkeypatch):
    seen, real = [], script.update
    monkeypatch.setattr(script, "update", lambda state, batch: (seen.append(batch.inputs), real(state, batch))[1])
    train(data, "out", "--max_iters", 2)
    expected = dataset.open_dataset(data).rows("train", 16).shuffled(1337, 0, 8)[0]
    assert torch.cat(seen).tolist() == expected.tolist()


def test_a_config_repeats_the_validation_of_a_run_whose_micro_batch_was_fitted(data):
    train(data, "first", "--batch_size", "auto", "--target_batch", 32, "--max_iters", 2)
    run("train", "--config", "first/config.json", "--out_dir", "again")
    first, again = (json.loads(Path(out, "config.json").read_text()) for out in ("first", "again"))
    assert first["eval_sequences"] == again["eval_sequences"] != first["eval_iters"] * first["batch_size"]
