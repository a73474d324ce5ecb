"""The check that a recorded update must pass, on a CPU, with a recorder that replays operations as a graph does."""

import dataclasses
import importlib.util
import json
import random
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import assert_same_run, state_for, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import train as script
from dataset import Batch
from gptkiln.device import cuda_graph, runtime
from gptkiln.training import graphs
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
        return tree_map(current, output)


@pytest.fixture(autouse=True)
def graphs_on_a_cpu(monkeypatch):
    def record_graph(step, device):
        with Recorder() as recorder:
            output = step()
        return lambda: recorder.replay(output)

    monkeypatch.setattr(runtime, "has_graphs", lambda device: True)
    monkeypatch.setattr(cuda_graph, "record_graph", record_graph)


def trains_as_eagerly(data, *more):
    """Returns what the run with graphs said, once it has given the same bits as one without."""
    train(data, "eager", *RUN, *more, "--cuda_graphs", "False")
    notices = train(data, "out", *RUN, *more, "--cuda_graphs").stderr
    assert_same_run("out", "eager")
    assert json.loads(Path("out/config.json").read_text())["cuda_graphs"] == ("without CUDA graphs" not in notices)
    return notices


@pytest.mark.parametrize("more", ["", "--preset gpt2", "--optimizer lion --recompute --dropout 0", "--loss_chunk 24"])
def test_replays_give_the_eager_run_and_the_check_leaves_no_trace(data, more, monkeypatch):
    real = Mock(wraps=script.update)  # a list of our own would be taken for an edit's counter
    monkeypatch.setattr(script, "update", lambda *arguments: real(*arguments))
    assert "without" not in trains_as_eagerly(data, *more.split())
    assert real.call_count == 8 + 2 * len(graphs.RATE_FACTORS) + 1  # the eager run, two trials and the recording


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
    assert trains_as_eagerly(data, "--decay_lr", "False").count("training without CUDA graphs") == 1


def test_in_float16_a_recording_that_fails_after_unscaling_leaves_a_scaler_that_works(data, monkeypatch):
    def record_graph(step, device):
        with monkeypatch.context() as patch:
            patch.setattr(Optimizer, "step", lambda *_, **__: torch.empty(2**60))
            step()

    monkeypatch.setattr(cuda_graph, "record_graph", record_graph)
    assert "without CUDA graphs" in trains_as_eagerly(data, "--dtype", "float16")


@pytest.mark.parametrize(
    "change",
    [lambda model: setattr(model, "calls", model.calls + 1), lambda _: random.random(), lambda _: np.random.rand()],
)
def test_a_model_that_changes_python_values_is_not_recorded(data, change, monkeypatch, capsys):
    state, real = state_for(data, "--cuda_graphs"), GPT.hidden
    state.model.calls = 0
    monkeypatch.setattr(GPT, "hidden", lambda model, *more: (change(model), real(model, *more))[1])
    assert graphs.graphed(script.update, script.set_learning_rates, state) is script.update
    assert "changes Python values" in capsys.readouterr().err


def test_an_update_that_depends_on_the_step_is_not_recorded(data, capsys):
    def update(state, batch):
        return script.update(state, batch if state.progress.step < 5 else Batch(batch.inputs, batch.inputs))

    assert graphs.graphed(update, script.set_learning_rates, state_for(data, "--cuda_graphs")) is update
    assert "depends on the step's number" in capsys.readouterr().err


def warm_up_the_momentum(state):
    for group in state.optimizer.param_groups:
        group["momentum"] = min(0.95, 0.93 + 0.005 * state.progress.step)


def schedule_the_decay(state):
    for group in state.optimizer.param_groups:
        group["weight_decay"] = 0.01 / state.progress.step


def shrink_the_embedding_once(state):
    if state.progress.step == 3:  # a step that no trial update has
        state.model.embed.weight.data.mul_(0.5)


def decay_by_the_rate(state):
    state.model.embed.weight.data.mul_(1 - state.learning_rate / 100)


def decay_by_a_groups_rate(state):
    state.model.embed.weight.data.mul_(1 - state.optimizer.param_groups[0]["lr"] / 1000)


@pytest.mark.parametrize("edit", [decay_by_the_rate, decay_by_a_groups_rate])
def test_an_update_that_uses_the_learning_rate_as_a_number_gives_the_eager_run(data, edit, monkeypatch):
    real = script.update
    monkeypatch.setattr(script, "update", lambda state, batch: (real(state, batch), edit(state))[0])
    assert "or its rate" in trains_as_eagerly(data)


def raise_a_beta_once(state):
    for group in state.optimizer.param_groups if state.progress.step == 3 else ():
        group["betas"] = (0.5, 0.99)


@pytest.mark.parametrize("edit", [warm_up_the_momentum, schedule_the_decay, shrink_the_embedding_once])
def test_an_update_that_follows_the_step_gives_the_eager_run(data, edit, monkeypatch):
    real = script.update
    monkeypatch.setattr(script, "update", lambda state, batch: (edit(state), real(state, batch))[1])
    assert trains_as_eagerly(data).count("without CUDA graphs") == 1


@pytest.mark.parametrize("edit", [warm_up_the_momentum, schedule_the_decay, raise_a_beta_once])
def test_an_optimizer_setting_that_is_scheduled_with_the_rates_gives_the_eager_run(data, edit, monkeypatch):
    real = script.set_learning_rates
    monkeypatch.setattr(script, "set_learning_rates", lambda state: (edit(state), real(state))[1])
    train(data, "eager", *RUN, "--cuda_graphs", "False")
    assert train(data, "out", *RUN, "--cuda_graphs").stderr.count("without CUDA graphs") == 1
    assert_same_run("out", "eager")


def test_a_graph_is_dropped_when_the_loop_changes_an_attribute_of_the_model(data, monkeypatch):
    real_hidden, real_batches = GPT.hidden, script.training_batches

    def batches(state):
        for batch in real_batches(state):
            state.model.factor = 1.0 if state.progress.step < 3 else 0.5
            yield batch

    monkeypatch.setattr(GPT, "hidden", lambda model, *more: real_hidden(model, *more) * getattr(model, "factor", 1.0))
    monkeypatch.setattr(script, "training_batches", batches)
    train(data, "eager", *RUN, "--cuda_graphs", "False")
    assert train(data, "out", *RUN, "--cuda_graphs").stderr.count("without CUDA graphs") == 1
    assert_same_run("out", "eager")


@pytest.mark.parametrize(
    "change",
    [
        lambda state: setattr(state.cfg, "grad_clip", 0.01),
        lambda state: setattr(state, "cfg", dataclasses.replace(state.cfg, grad_clip=0.01)),
        lambda state: setattr(state.model.config, "token_noise", 0.5),
    ],
)
def test_a_graph_is_dropped_when_the_loop_changes_a_config(data, change, monkeypatch):
    real = script.training_batches

    def batches(state):
        for batch in real(state):
            if state.progress.step == 3:
                change(state)
            yield batch

    monkeypatch.setattr(script, "training_batches", batches)
    train(data, "eager", *RUN, "--cuda_graphs", "False")
    assert train(data, "out", *RUN, "--cuda_graphs").stderr.count("without CUDA graphs") == 1
    assert_same_run("out", "eager")


@pytest.mark.parametrize("kind", ["attribute", "buffer", "word"])
def test_a_graph_is_dropped_when_the_loop_replaces_a_tensor_or_a_word(data, kind, monkeypatch):
    real_model, real_hidden, real_batches = script.new_model, GPT.hidden, script.training_batches

    def new_model(plan):
        model = real_model(plan)
        model.mode = "whole"
        if kind == "buffer":
            model.register_buffer("factor", torch.ones(()), persistent=False)
        model.factor = torch.ones(())
        return model

    def hidden(model, *more):
        return real_hidden(model, *more) * getattr(model, "factor", 1) / len(getattr(model, "mode", "none"))

    def batches(state):
        for batch in real_batches(state):
            if state.progress.step == 3:
                setattr(state.model, *(("mode", "half") if kind == "word" else ("factor", torch.tensor(0.5))))
            yield batch

    monkeypatch.setattr(script, "new_model", new_model)
    monkeypatch.setattr(GPT, "hidden", hidden)
    monkeypatch.setattr(script, "training_batches", batches)
    train(data, "eager", *RUN, "--cuda_graphs", "False")
    assert train(data, "out", *RUN, "--cuda_graphs").stderr.count("going on without CUDA graphs") == 1
    assert_same_run("out", "eager")


def test_a_tensor_that_each_forward_pass_sets_aside_leaves_the_graph_in_use(data, monkeypatch):
    real = GPT.hidden

    def hidden(model, *more):
        states = real(model, *more)
        model.size_of_states = states.detach().square().mean(-1, keepdim=True)
        return states / model.size_of_states

    monkeypatch.setattr(GPT, "hidden", hidden)
    assert "without" not in trains_as_eagerly(data, "--eval_interval", 2)


def test_a_count_that_starts_as_none_is_none_again_after_the_check(data):
    def update(state, batch):
        state.model.calls = (state.model.calls or 0) + 1
        return script.update(state, batch)

    state = state_for(data, "--cuda_graphs")
    state.model.calls = None
    assert graphs.graphed(update, script.set_learning_rates, state) is update
    assert state.model.calls is None


def test_samples_and_a_warning_between_the_steps_leave_the_graph_in_use(data, monkeypatch):
    real = script.training_batches

    def batches(state):
        for batch in real(state):
            exec("import warnings; warnings.warn('an ignored one', ResourceWarning)", vars(script))
            yield batch

    monkeypatch.setattr(script, "training_batches", batches)
    assert "without" not in train(data, "out", *RUN, "--cuda_graphs", "--eval_interval", 2, "--sample_tokens", 4).stderr


CALLS = 0


def test_an_update_that_counts_in_a_global_variable_gives_the_eager_run(data, monkeypatch):
    real = script.update

    def update(state, batch):
        global CALLS
        if (CALLS := CALLS + 1) % 8 == 6:
            state.model.embed.weight.data.mul_(0.5)
        return real(state, batch)

    monkeypatch.setattr(script, "update", update)
    assert "changes Python values" in trains_as_eagerly(data)


class Tally:
    def __init__(self):
        self.calls = 0


def count_in_a_list(kept):
    kept["history"].append(None)
    return len(kept["history"])


def count_in_an_object(kept):
    kept["tally"].calls += 1
    return kept["tally"].calls


def count_under_a_new_key(kept):
    kept["calls"] = kept.get("calls", 0) + 1
    return kept["calls"]


KEPT = {"history": [], "tally": Tally()}


@pytest.mark.parametrize("count", [count_in_a_list, count_in_an_object, count_under_a_new_key])
def test_an_update_that_counts_inside_a_container_gives_the_eager_run(data, count, monkeypatch):
    real = script.update

    def update(state, batch):
        if count(KEPT) % 8 == 6:
            state.model.embed.weight.data.mul_(0.5)
        return real(state, batch)

    monkeypatch.setattr(script, "update", update)
    assert "changes Python values" in trains_as_eagerly(data)


COUNTERS = {
    "global": "calls = 0\ndef count():\n    global calls\n    calls += 1\n    return calls",
    "new global": "def count():\n    global n\n    n = globals().get('n', 0) + 1\n    return n",
    "closure": "def new(n):\n    def count():\n        nonlocal n\n        n += 1\n        return n\n    return count\n"
    "count = new(0)",
    "class": "class Tally:\n    n = 0\ndef count():\n    Tally.n += 1\n    return Tally.n",
    "function": "def count():\n    count.n = getattr(count, 'n', 0) + 1\n    return count.n",
    "default": "def count(seen=[]):\n    seen.append(None)\n    return len(seen)",
    "slots": "class Tally:\n    __slots__ = ('n',)\n    def add(self):\n        self.n += 1\n        return self.n\n"
    "tally = Tally()\ntally.n = 0\ncount = tally.add",
    "decorated": "n = np.int64(0)\n@torch.no_grad()\ndef count():\n    global n\n    n += 1\n    return n",
    "partial": "count = functools.partial(lambda seen: (seen.append(0), len(seen))[1], [])",
    "iterator": "calls = itertools.count(1)\ndef count():\n    return next(calls)",
    "array": "calls = np.zeros(1)\ndef count():\n    calls[0] += 1\n    return calls[0]",
}


def imported(source, monkeypatch):
    """A file of the user's own, beside the scripts."""
    Path("my_edit.py").write_text(f"import functools, itertools, numpy as np, torch\n{source}\n")
    spec = importlib.util.spec_from_file_location("my_edit", Path("my_edit.py").resolve())
    monkeypatch.setitem(sys.modules, "my_edit", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("place", COUNTERS)
def test_an_update_that_counts_in_another_file_gives_the_eager_run_wherever_it_keeps_the_count(
    data, place, monkeypatch
):
    real, count = script.update, imported(COUNTERS[place], monkeypatch).count

    def update(state, batch):
        if count() % 8 == 6:
            state.model.embed.weight.data.mul_(0.5)
        return real(state, batch)

    monkeypatch.setattr(script, "update", update)
    assert trains_as_eagerly(data).count("training without CUDA graphs") == 1


def test_a_hook_that_counts_is_not_recorded_and_its_count_is_put_back(data, monkeypatch, capsys):
    state, edit = state_for(data, "--cuda_graphs"), imported(COUNTERS["closure"], monkeypatch)
    state.model.blocks[0].register_forward_hook(lambda module, inputs, output: output * (edit.count() < 100))
    assert graphs.graphed(script.update, script.set_learning_rates, state) is script.update
    assert "changes Python values" in capsys.readouterr().err and edit.count() == 1


def test_constants_and_an_open_file_in_another_file_leave_the_graph_in_use(data, monkeypatch):
    source = "import enum\nclass Kind(enum.IntEnum):\n    A = 1\nunused = np.zeros(3)\nlog = open('log', 'w')\n"
    edit = imported(source + "def factor():\n    log.flush()\n    return float(Kind.A)", monkeypatch)
    real, factor = GPT.hidden, edit.factor
    monkeypatch.setattr(GPT, "hidden", lambda model, *more: real(model, *more) * factor())
    with edit.log:
        assert "without" not in trains_as_eagerly(data)


def test_an_optimizer_that_counts_its_steps_in_python_gives_the_eager_run(data, monkeypatch):
    real = Optimizer.step

    def step(self, **named):
        self.steps = getattr(self, "steps", 0) + 1
        return None if self.steps == 6 else real(self, **named)

    monkeypatch.setattr(Optimizer, "step", step)
    assert "changes Python values" in trains_as_eagerly(data)


def test_the_check_runs_two_micro_batches_of_each_update_however_many_a_step_has(data, monkeypatch):
    real = Mock(wraps=script.update)
    monkeypatch.setattr(script, "update", lambda state, batch: real(state, batch))
    assert "without" not in trains_as_eagerly(data, "--gradient_accumulation_steps", 5)
    sizes = [len(call.args[1].inputs) // 4 for call in real.call_args_list]
    assert sizes[8:] == [2] * (2 * len(graphs.RATE_FACTORS) + 1) + [5]  # the last is only recorded
