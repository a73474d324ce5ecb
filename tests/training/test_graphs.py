"""When a CUDA graph is used, and the check that it must pass. A recorder replays a CPU's operations as a graph does."""

import importlib
import json
import random
import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from chat_support import animal_chats, write_chats
from editing import among_imports, edited
from fallbacks import watch_fallbacks
from support import ROOT, TINY, assert_same_run, rows, run, state_for, stored, train, write
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import train as script
from dataset import Batch
from gptkiln.device import cuda_graph, runtime, shipped
from gptkiln.training import graphs
from gptkiln.training.logged import log
from model import GPT
from optim import Optimizer

RUN = ["--max_iters", 8, "--dropout", 0.1, "--gradient_accumulation_steps", 2, "--loss_chunk", 0]


class Recorder(TorchDispatchMode):
    """Keeps each operation with its very tensors and with its Python numbers as they were, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        if function.namespace == "aten":
            self.operations.append((function, arguments, named or {}, result))
        return result

    @torch.no_grad()
    def replay(self, output):
        newer = {}  # a tensor that the recording made -> the one that this replay made in its place

        def current(leaf):
            return newer.get(leaf, leaf) if isinstance(leaf, torch.Tensor) else leaf

        for function, arguments, named, result in self.operations:
            again = function(*tree_map(current, arguments), **tree_map(current, named))
            pairs = zip(tree_leaves(result), tree_leaves(again), strict=True)
            newer |= {old: new for old, new in pairs if isinstance(old, torch.Tensor)}
        for function, _, _, result in self.operations:  # a graph writes to the same memory, which `log` relies on
            if function is torch.ops.aten.clone.default:
                result.data.copy_(newer[result])
        return tree_map(current, output)


@pytest.fixture(autouse=True)
def graphs_on_a_cpu(monkeypatch):
    def record_graph(step, device):
        with Recorder() as recorder:
            output = step()
        return lambda: recorder.replay(output)

    monkeypatch.setattr(runtime, "has_graphs", lambda device: True)
    monkeypatch.setattr(cuda_graph, "record_graph", record_graph)


def used_a_graph(out):
    return json.loads(Path(out, "config.json").read_text())["cuda_graphs"]


def trains_as_eagerly(data, *more):
    """Returns what the run with graphs said, once it has given the same bits as one without."""
    train(data, "eager", *RUN, *more, "--cuda_graphs", "False")
    notices = train(data, "out", *RUN, *more, "--cuda_graphs").stderr
    assert_same_run("out", "eager")
    assert used_a_graph("out") == ("without CUDA graphs" not in notices)
    return notices


@pytest.mark.parametrize("more", ["", "--preset gpt2", "--optimizer lion --recompute --dropout 0", "--loss_chunk 24"])
def test_replays_give_the_eager_run_and_the_check_leaves_no_trace(data, more, monkeypatch):
    real = Mock(wraps=script.update)
    monkeypatch.setattr(script, "update", lambda *arguments: real(*arguments))
    trains_as_eagerly(data, *more.split())
    assert used_a_graph("out")
    assert real.call_count == 8 + 2 * len(graphs.RATE_FACTORS) + 1  # the eager run, two eager checks and the recording


def test_a_resumed_run_replays_the_same_dropout(data):
    train(data, "whole", *RUN, "--cuda_graphs", "--save_interval", 3, "--keep_checkpoints", 9)
    train(data, "out", *RUN, "--resume_from_checkpoint", "whole/checkpoints/step_00000003.pt")
    assert_same_run("out", "whole")


def stale_input(monkeypatch):
    real = graphs.record

    def record(update, set_learning_rates, state, batch):
        replay, first = real(update, set_learning_rates, state, batch), Batch(*torch.stack([*batch]))
        return lambda state, batch: replay(state, first)

    monkeypatch.setattr(graphs, "record", record)


def frozen_rate(monkeypatch):
    real = graphs.record

    def record(update, set_learning_rates, state, batch):
        set_learning_rates(state)
        return real(update, lambda state: None, state, batch)

    monkeypatch.setattr(graphs, "record", record)


def frozen_rate_of_adamw_alone(monkeypatch):
    real = Optimizer.step_adamw
    monkeypatch.setattr(
        Optimizer, "step_adamw", lambda self, group, p, rate, *more: real(self, group, p, rate.item(), *more)
    )


def frozen_dropout(monkeypatch):
    real = cuda_graph.record_graph

    def record_graph(step, device):
        replay = real(step, device)
        return lambda: (torch.manual_seed(5), replay())[1]

    monkeypatch.setattr(cuda_graph, "record_graph", record_graph)


def failed_capture(monkeypatch):
    def record_graph(step, device):
        step()
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graph, "record_graph", record_graph)


@pytest.mark.parametrize(
    "fault", [stale_input, frozen_rate, frozen_rate_of_adamw_alone, frozen_dropout, failed_capture]
)
def test_a_wrong_replay_is_named_once_and_the_run_is_the_eager_one(data, fault, monkeypatch):
    fault(monkeypatch)
    fallbacks = watch_fallbacks(monkeypatch)
    assert trains_as_eagerly(data, "--decay_lr", "False").count("training without CUDA graphs") == 1
    assert len(fallbacks) == 1


def test_in_float16_a_recording_that_fails_after_unscaling_leaves_a_scaler_that_works(data, monkeypatch):
    def record_graph(step, device):
        with monkeypatch.context() as patch:
            patch.setattr(Optimizer, "step", lambda *_, **__: torch.empty(2**60))
            step()

    monkeypatch.setattr(cuda_graph, "record_graph", record_graph)
    assert "without CUDA graphs" in trains_as_eagerly(data, "--dtype", "float16")


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_model_that_draws_random_numbers_on_the_cpu_is_not_recorded(data, draw, monkeypatch, capsys):
    state = state_for(data, "--cuda_graphs")
    real = GPT.hidden
    monkeypatch.setattr(GPT, "hidden", lambda model, *more: (draw(), real(model, *more))[1])
    assert graphs.graphed(script.update, script.set_learning_rates, state) is script.update
    assert "random numbers on the CPU" in capsys.readouterr().err


def change_before_step_3(change, monkeypatch):
    """Has the training loop call `change(state)`, as an edit of it would."""
    real = script.training_batches

    def batches(state):
        for batch in real(state):
            if state.progress.step == 3:
                change(state)
            yield batch

    monkeypatch.setattr(script, "training_batches", batches)


def test_a_tensor_that_the_loop_changes_in_place_reaches_the_graph(data, monkeypatch):
    change_before_step_3(lambda state: state.model.embed.weight.data.mul_(0.5), monkeypatch)
    trains_as_eagerly(data)
    assert used_a_graph("out")


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.model.embed.requires_grad_(False),
        lambda state: state.model.blocks[0].register_forward_hook(lambda module, inputs, output: output / 2),
        lambda state: setattr(state.model.blocks[0].mlp.activation, "function", torch.tanh),
        lambda state: setattr(state.model.blocks[0], "mlp", torch.nn.Identity()),
    ],
    ids=["freeze", "hook", "activation", "submodule"],
)
def test_by_default_a_program_that_changes_the_model_during_training_gets_the_eager_run(data, change, monkeypatch):
    monkeypatch.setattr(runtime, "GRAPH_STEPS", 1)
    monkeypatch.setattr(shipped, "CHECKSUMS", {})
    change_before_step_3(change, monkeypatch)
    train(data, "eager", *RUN, "--cuda_graphs", "False")
    notices = train(data, "out", *RUN).stderr
    assert_same_run("out", "eager")
    assert not used_a_graph("out")
    assert "called from another program" in notices and notices.count("--cuda_graphs True") == 1


@pytest.mark.parametrize("file", [None, "train.py", "model.py", "optim.py"])
def test_the_command_uses_a_graph_by_default_unless_a_script_is_edited(data, file, monkeypatch, capsys):
    checksums = {name: shipped.checksum((ROOT / name).read_bytes()) for name in shipped.CHECKSUMS}
    edits = [among_imports(file, "MY_SETTING = 1")] if file else []
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, [*TINY, *RUN, "--data", data])])
    with edited(*edits):
        importlib.import_module("gptkiln.device.shipped").CHECKSUMS = checksums
        importlib.import_module("gptkiln.device.cuda_graph").record_graph = cuda_graph.record_graph
        vars(importlib.import_module("gptkiln.device.runtime")).update(has_graphs=runtime.has_graphs, GRAPH_STEPS=1)
        runpy.run_path("mine/train.py", run_name="__main__")
    assert used_a_graph("out") == (file is None)
    assert capsys.readouterr().err.count(f"you have edited {file}. --cuda_graphs True") == (file is not None)


def test_the_check_runs_two_micro_batches_of_each_update_however_many_a_step_has(data, monkeypatch):
    real = Mock(wraps=script.update)
    monkeypatch.setattr(script, "update", lambda state, batch: real(state, batch))
    trains_as_eagerly(data, "--gradient_accumulation_steps", 5)
    assert used_a_graph("out")
    sizes = [len(call.args[1].inputs) // 4 for call in real.call_args_list]
    assert sizes[8:] == [2] * (2 * len(graphs.RATE_FACTORS) + 1) + [5]  # the last is only recorded


def test_replays_log_each_steps_own_numbers_and_count_its_tokens(data, monkeypatch):
    real = script.next_token_loss

    def next_token_loss(model, batch):
        log("mean_id", batch.inputs.float().mean())
        log("width", batch.inputs.size(1))
        return real(model, batch)

    monkeypatch.setattr(script, "next_token_loss", next_token_loss)
    trains_as_eagerly(data)
    assert used_a_graph("out")
    for column in ("mean_id", "width", "val_mean_id", "tokens"):
        assert [row.get(column) for row in rows("out")] == [row.get(column) for row in rows("eager")]
    assert len({row["mean_id"] for row in rows("out")}) == 8
    assert stored("out/latest.pt")["figures"]["tokens"] == 8 * 2 * 4 * 16


def test_a_number_that_the_schedule_logs_is_each_steps_own_in_a_replay(data, monkeypatch):
    real = script.set_learning_rates
    monkeypatch.setattr(script, "set_learning_rates", lambda state: (real(state), log("rate", state.learning_rate)))
    trains_as_eagerly(data)
    assert used_a_graph("out")
    assert [row["rate"] for row in rows("out")] == [row["lr"] for row in rows("out")]


def test_an_update_that_logs_a_changing_python_number_is_not_replayed(data, monkeypatch):
    real = script.update
    monkeypatch.setattr(script, "update", lambda state, batch: (log("own", state.progress.step), real(state, batch))[1])
    trains_as_eagerly(data)
    assert [row["own"] for row in rows("out")] == list(range(1, 9))


def test_a_graph_that_was_the_default_is_not_kept_by_resuming_or_repeating_after_an_edit(data, monkeypatch):
    monkeypatch.setattr(runtime, "GRAPH_STEPS", 1)
    monkeypatch.setattr(shipped, "why_code_may_differ", lambda: None)
    train(data, "out", *RUN, "--max_iters", 2)
    assert used_a_graph("out")
    monkeypatch.setattr(shipped, "why_code_may_differ", lambda: "you have edited model.py")
    run("train", "--config", "out/config.json", "--out_dir", "again")
    run("train", "--resume", "--max_iters", 3)
    assert not used_a_graph("again") and not used_a_graph("out")


@pytest.fixture
def recordings(monkeypatch):
    """Has decoders use the recorder too. The list gets an entry for each step that they record."""
    recorded = []

    def replayable(step, device):
        step()
        recorded.append(step)
        return cuda_graph.record_graph(step, device)

    monkeypatch.setattr(cuda_graph, "replayable", replayable)
    return recorded


@pytest.fixture
def grpo_flags(data):
    run("prepare", write_chats("chats.jsonl", animal_chats(20)), "--tokenizer", data)
    train("chats", "base", "--preset", "speedrun", "--max_iters", 3, "--block_size", 128, "--sample_tokens", 0)
    write("mine.py", "def odd(completion_ids):\n    return [sum(ids) % 2 for ids in completion_ids]")
    settings = "--device cpu --init_from base --data chats --reward mine.py:odd --reply_tokens 4 --log_interval 1"
    return [*settings.split(), "--max_iters", 4, "--batch_size", 2, "--eval_sequences", 2, "--learning_rate", 0.02]


@pytest.mark.parametrize("more", ["--dtype bfloat16", "--dtype float32 --lora_rank 2"])
def test_grpo_records_each_shape_once_and_its_replies_follow_the_weights(grpo_flags, more, recordings, monkeypatch):
    monkeypatch.setattr(shipped, "why_code_may_differ", lambda: "you have edited model.py")
    run("train", *grpo_flags, *more.split(), "--out_dir", "edited")
    assert len(recordings) > 4 + 1  # in every step, since an edit might change what a step computes
    recordings.clear()

    monkeypatch.setattr(shipped, "why_code_may_differ", lambda: None)
    run("train", *grpo_flags, *more.split())
    assert len(recordings) == 3  # for training's batch, for validation's, and for the answers that `drift` follows
    assert_same_run("out", "edited")


def test_without_cuda_graphs_no_decoding_is_recorded_either(grpo_flags, recordings, monkeypatch):
    monkeypatch.setattr(shipped, "why_code_may_differ", lambda: None)
    line = [*grpo_flags, "--max_iters", 1, "--questions", "chats.jsonl"]
    run("train", *line, "--cuda_graphs", "False")
    assert not recordings
    run("train", *line, "--cuda_graphs", "--out_dir", "asked")
    assert recordings and used_a_graph("asked")
