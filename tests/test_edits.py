"""An edit takes effect everywhere, or gptkiln says that it cannot. Each is made to a copy of the scripts."""

import ast
import importlib
import json
import math
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from chat_support import animal_chats, write_chats
from editing import (
    among_imports,
    as_field,
    at_end,
    at_start,
    before_return,
    edit,
    edited,
    in_place_of,
    in_place_of_return,
    worked_edit,
)
from forked import fork
from support import (
    ROOT,
    TINY,
    assert_only_its_speed_is_said,
    assert_same_run,
    call,
    ids_in,
    losses,
    message_of,
    refused,
    rows,
    run,
    state_for,
    stored,
    train,
    write,
)

import config
import train as script
from gptkiln.planning import estimate

CAP = in_place_of_return("model.py", "GPT.logits", "return 2 * torch.tanh(RESULT / 2)")
SCALED_HIDDEN = in_place_of_return("model.py", "GPT.hidden", "return 2 * RESULT")
LION = as_field("config.py", "TrainingConfig", 'optimizer: Literal["muon", "adamw", "lion"] = "lion"')


def in_block(lines):
    return at_end("model.py", "Block.__init__", lines)


def block_output(expression):
    return in_place_of_return("model.py", "Block.forward", f"return {expression}")


def token_losses(expression):
    return in_place_of_return("model.py", "GPT.token_losses", f"return {expression}")


def after_loss(line):
    return before_return("model.py", "GPT.forward", line)


def load(run_folder):
    return importlib.import_module("pretrained").load(run_folder)


def resolved(out):
    return json.loads(Path(out, "config.json").read_text())


def assert_resumes_exactly(data, *more):
    line = ["--max_iters", 8, "--n_layer", 2, "--dropout", 0.1, "--save_interval", 3, "--keep_checkpoints", 9, *more]
    train(data, "out", *line)
    with mock.patch("gptkiln.weights.checkpoint.warn_that_code_differs") as warn:
        run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000003.pt", "--out_dir", "again")
    warn.assert_not_called()
    assert_same_run("out", "again")
    assert json.loads(Path("again/result.json").read_text())["warnings"] == []


def assert_samples_as_without_a_cache(out):
    saved = load(out)
    ids = saved.tokenizer.encode("The cat")
    start = len(ids)
    while len(ids) < 14:
        ids.append(saved.model()(torch.tensor([ids]))[0][0, -1, : saved.tokenizer.vocab_size].argmax().item())
    result = run("sample", "--model", out, "--prompt", "The cat", "--temperature", 0, "--max_new_tokens", 14 - start)
    assert result.stdout.rstrip("\ufffd\n") == saved.tokenizer.decode(ids).rstrip("\ufffd\n")
    return result.stderr


def test_a_cap_on_the_logits_is_in_training_evaluation_and_sampling_chunked_or_not(data):
    with edited(CAP):
        for chunk in (0, 7):
            train(data, chunk, "--max_iters", 60, "--loss_chunk", chunk)
            assert resolved(str(chunk))["loss_chunk"] == chunk
        assert dict(losses("7")) == pytest.approx(dict(losses("0")), rel=1e-3)
        floor = math.log(1 + 349 * math.exp(-4))  # with the right token at 2 and all the others at -2
        scored = json.loads(run("eval", "--model", "7", "--data", data, "--json").stdout)["loss"]
        assert floor < min(rows("7")[-1]["loss"], rows("7")[-1]["val_loss"], scored) and scored < 4.5
        assert max(load("7").logprobs("The cat sold some bread in 1984.")) < -floor
        decoder = importlib.import_module("gptkiln.inference.generate").Decoder(load("7").model(), 1, 8)
        assert decoder.uses_cache and 1.5 < decoder.prefill(torch.tensor([[1, 2]])).abs().max() <= 2


@pytest.mark.parametrize("term", ["3 + 0 * hidden.sum()", "3 + 0 * logits.logsumexp(-1).mean()"])
def test_a_term_that_forward_adds_is_in_training_and_validation_chunked_or_not(data, term):
    train(data, "stock", "--max_iters", 4)
    plain = json.loads(run("eval", "--model", "stock", "--data", data, "--json").stdout)["loss"]
    with edited(after_loss(f"loss = loss + {term}")):
        for chunk in (0, 7):
            batch = ["--batch_size", 2, "--target_batch", 4, "--eval_sequences", 8]
            notices = train(data, "out", "--max_iters", 4, "--loss_chunk", chunk, *batch).stderr
            assert "val_loss is not the cross-entropy" in notices
            for column in ("loss", "val_loss"):
                assert rows("out")[-1][column] == pytest.approx(rows("stock")[-1][column] + 3, rel=1e-4)
        assert json.loads(run("eval", "--data", data, "--json").stdout)["loss"] == pytest.approx(plain, rel=1e-4)


def test_logits_that_only_forward_changes_are_refused(data):
    halved = "if targets is None:\n    return self.logits(self.hidden(ids)) / 2, None"
    with edited(at_start("model.py", "GPT.forward", halved)):
        assert "GPT.hidden or GPT.logits" in refused("train", *TINY, "--data", data, "--init", "gpt2")


def test_an_edited_model_is_not_exported_as_a_stock_one(data):
    with edited(SCALED_HIDDEN):
        train(data, "out", "--max_iters", 4)
        assert "a stock Qwen3ForCausalLM gives other logits" in refused("convert", "out", "--to", "gguf", "--out", "x")
    assert not Path("x").exists()


def test_a_checkpoint_under_other_code_says_so_and_names_its_own(data):
    train(data, "out", "--max_iters", 4, "--dtype", "bfloat16")
    assert "warning" not in run("sample", "--dtype", "bfloat16").stderr
    with edited(at_start("model.py", "MLP", "# an edit that changes nothing")):
        assert "warning" not in run("sample").stderr
    with edited(SCALED_HIDDEN):
        (line,) = [line for line in run("sample").stderr.splitlines() if "warning" in line]
        assert "computes something else" in line and line.endswith("out/code")
        assert "computes something else" in run("train", "--resume", "--max_iters", 5).stderr
    assert Path("out/code/model.py").read_text() == (ROOT / "model.py").read_text()
    assert "out/code/edit-1" in run("sample", "--model", "out/latest.pt").stderr
    own = fork("out/code/edit-1/sample.py", "--model", "out/latest.pt")
    assert own.returncode == 0 and "warning" not in own.stderr


def test_a_run_records_its_commit_and_whether_it_was_edited(data):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(["git", *identity, *words], cwd="mine", capture_output=True, text=True).stdout.strip()

    with edited():
        git("init"), git("add", "."), git("commit", "-m", "test")
        train(data, "clean", "--max_iters", 1)
    with edited(CAP):
        train(data, "out", "--max_iters", 1)
    for out, is_edited in (("clean", False), ("out", True)):
        assert resolved(out)["about"]["git"] == {"commit": git("rev-parse", "HEAD"), "edited": is_edited}


def test_a_new_parameter_keeps_its_initial_value_and_a_new_table_is_a_table():
    def built():
        model = importlib.import_module("model").GPT(config.GPTConfig(n_layer=1, n_embed=32))
        groups = importlib.import_module("optim").parameter_groups(model, config.TrainingConfig())
        return model, {name: (group["rule"], group["gain"]) for group in groups for name in group["param_names"]}

    line = "self.scale, self.values = nn.Parameter(torch.full((4,), 0.1)), nn.Embedding(4096, 32)"
    stock_flops = estimate.flops_per_token(built()[0])
    with edited(in_block(f"{line}; self.mix = nn.Linear(2, 2, bias=False); nn.init.eye_(self.attn.v.weight)")):
        model, rules = built()
    assert model.blocks[0].scale.tolist() == pytest.approx([0.1] * 4)
    assert torch.equal(model.blocks[0].attn.v.weight, torch.eye(32))
    assert rules["blocks.0.values.weight"] == rules["embed.weight"] == ("adamw", 50)
    assert rules["blocks.0.mix.weight"] == ("muon", 20)
    assert estimate.flops_per_token(model) == stock_flops + 6 * 4  # for the vector: no token meets the other two


AWKWARD = [
    in_block(
        "self.attn.k.weight.requires_grad_(False); self.unused = nn.Linear(3, 3); "
        "self.mlp.gate.weight = self.mlp.up.weight; "
        "self.register_buffer('seen', torch.zeros((), dtype=torch.long)); self.gain = nn.Parameter(torch.tensor(0.9)); "
        "self.register_buffer('ramp', torch.linspace(1, 2, config.n_embed), persistent=False)"
    ),
    block_output("RESULT * self.gain * self.ramp + 0 * self.seen.add_(int(self.training))"),
]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_frozen_unused_and_shared_parameters_and_buffers_train_resume_and_load(data, optimizer):
    with edited(*AWKWARD):
        assert_resumes_exactly(data, "--optimizer", optimizer, "--log_sharpness")
        assert_samples_as_without_a_cache("out")
    early, late = (stored(f"out/{name}.pt")["model"] for name in ("checkpoints/step_00000003", "latest"))
    same = {
        name.removeprefix("blocks.0.")
        for name in early
        if name.startswith("blocks.0") and early[name].equal(late[name])
    }
    assert same == {"attn.k.weight", "unused.weight", "unused.bias"} and late["blocks.0.seen"] == 8


def test_an_unused_parameter_works_on_two_ranks(data):
    with edited(*AWKWARD):
        result = fork("mine/train.py", *TINY, "--data", data, "--max_iters", 3, ranks=2)
    assert result.returncode == 0, result.stderr
    assert "blocks.0.unused.weight" in stored("out/latest.pt")["model"]


@pytest.mark.parametrize(
    ("change", "flag"),
    [(LION, "--optimizer lion"), (as_field("config.py", "GPTConfig", "n_layer: int = 1"), "--n_layer 1")],
)
def test_an_edit_in_config_py_is_the_same_run_as_the_flag(data, change, flag):
    line = ["--device", "cpu", "--data", data, "--max_iters", 2, "--block_size", 8]
    line += ["--eval_iters", 1, "--sample_tokens", 0]
    run("train", *line, *flag.split(), "--out_dir", "flag")
    with edited(change):
        run("train", *line, "--out_dir", "edit")
    assert_same_run("edit", "flag")
    assert resolved("edit")["learning_rate"] == (2e-4 if "lion" in flag else 2e-3)


def test_an_edit_that_a_preset_or_a_saved_run_overrides_is_named(data):
    train(data, "out", "--max_iters", 2)
    with edited(LION):
        assert re.search("the saved run overrides config.py: .*optimizer=muon", run("train", "--resume").stderr)
        notices = train(data, "b", "--preset", "gpt2", "--max_iters", 1, "--target_batch", 4).stderr
    assert re.search("--preset gpt2 overrides config.py: .*optimizer=adamw", notices)
    assert (resolved("b")["optimizer"], resolved("b")["weight_decay"]) == ("adamw", 0.1)


@pytest.mark.parametrize(
    ("declared", "flag", "in_toml", "value"),
    [
        ("tuple[float, float] = (0.5, 0.5)", ["1", "-2.5"], "[1, -2.5]", (1.0, -2.5)),
        ("list[float] = field(default_factory=list)", ["1,2e-3"], "[1, 2e-3]", [1.0, 0.002]),
        ("tuple[int, ...] | None = None", ["[3]"], "[3]", (3,)),
        ("dict[str, float] = field(default_factory=dict)", ['{"a": 1}'], "{a = 1}", {"a": 1.0}),
        ("Literal[1, 2] = 1", ["2"], "2", 2),
        ("float | Literal['auto'] = 'auto'", ["-4"], "-4", -4.0),
    ],
)
def test_a_new_field_of_any_plain_type_comes_typed_from_a_flag_a_file_and_a_resume(
    data, declared, flag, in_toml, value
):
    Path("c.toml").write_text(f"mine = {in_toml}")
    with edited(as_field("config.py", "TrainingConfig", f"mine: {declared}  # a test")):
        train(data, "flag", "--max_iters", 1, "--mine", *flag)
        train(data, "file", "--max_iters", 1, "--config", "c.toml")
        run("train", "--config", "flag/config.json", "--out_dir", "json")
        notices = run("train", "--out_dir", "flag", "--resume", "--max_iters", 2).stderr
        (changes,) = re.findall("changed from the saved run: (.*)", notices)
        assert "max_iters" in changes and "mine" not in changes
    for out in ("flag", "file", "json"):
        assert repr(stored(f"{out}/latest.pt")["training"]["settings"]["mine"]) == repr(value)


def test_fine_tuning_gives_a_parameter_that_was_added_since_its_initial_value(data, trained):
    with edited(in_block("self.gain = nn.Parameter(torch.tensor(0.75))"), block_output("RESULT * self.gain")):
        assert "lacks tensor blocks.0.gain" in refused("sample", "--model", trained)
        line = ["--device", "cpu", "--init_from", trained, "--data", data, "--max_iters", 1, "--learning_rate", 0]
        assert "keep their initial values: blocks.0.gain" in run("train", *line).stderr
    assert stored("out/ckpt.pt")["model"]["blocks.0.gain"] == 0.75


def test_an_optimizer_of_ones_own_follows_the_schedule_and_resumes(data):
    own = "return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)"
    with edited(in_place_of_return("optim.py", "make_optimizer", own)):
        assert_resumes_exactly(data)
    (group,) = stored("out/latest.pt")["training"]["optimizer"]["param_groups"]
    assert group["lr"] == pytest.approx(0.5 / 20) and rows("out")[-1]["val_loss"] < math.log(350) - 0.3
    assert "optimizer is 'SGD'" in message_of(call("train", "--resume", "--max_iters", 9))


def test_a_model_that_looks_back_outside_attention_decodes_without_the_cache(data):
    with edited(block_output("RESULT + F.pad(x, (0, 0, 1, -1))")):
        train(data, "out", "--max_iters", 30)
        assert "decoding without one" in assert_samples_as_without_a_cache("out")


def test_a_layer_that_runs_twice_has_a_cache_for_each_run(data):
    def loop_twice(function):
        (loop,) = [node for node in function.body if isinstance(node, ast.For)]
        return in_place_of(loop, f"{ast.unparse(loop)}\n" * 2)

    with edited(edit("model.py", "GPT.hidden", loop_twice)):
        assert_resumes_exactly(data)
        assert len(assert_samples_as_without_a_cache("out").splitlines()) == 1  # its speed, and no fallback
        assert "has its own code" in run("convert", "out", "--to", "hf", "--out", "x").stderr


def test_under_a_z_loss_scores_are_still_probabilities(data):
    with edited(token_losses("RESULT + 0.01 * logits.logsumexp(-1).square()")):
        assert "val_loss is not the cross-entropy" in train(data, "out", "--max_iters", 4).stderr
        saved, scoring = load("out"), importlib.import_module("gptkiln.inference.scoring")
        size, model = saved.tokenizer.vocab_size, saved.model()
        assert sum(math.exp(scoring.log_probabilities(model, [1, i], size)[0]) for i in range(size)) == pytest.approx(1)
        scored = run("eval", "--data", data, "--json").stdout
    assert scored == run("eval", "--data", data, "--json").stdout


EXPERTS = """
class Experts(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.router = nn.Linear(config.n_embed, 4, bias=False)
        self.experts = nn.ModuleList(MLP(config) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.router(x).softmax(-1).topk(TOP)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            *token, slot = torch.where(chosen == number)
            y = y.index_put(token, expert(x[*token]) * weights[*token, slot, None], accumulate=True)
        return y
"""


@pytest.mark.parametrize("top", [1, 2])
def test_a_mixture_of_experts_is_charged_for_the_experts_that_a_token_meets(data, top):
    train(data, "stock", "--max_iters", 1)
    experts = ("model.py", lambda source: source + EXPERTS.replace("TOP", str(top)))
    with edited(experts, in_block("self.mlp = Experts(config)")):
        train(data, "out", "--max_iters", 1)
    stock_flops, flops = (json.loads(Path(out, "result.json").read_text())["flops"] / 64 for out in ("stock", "out"))
    in_mlp, in_router = 3 * 16 * 64, 4 * 16
    assert flops == stock_flops + 6 * ((top - 1) * in_mlp + in_router)


def test_the_manuals_named_optimizer_trains_resumes_and_has_its_own_memory_estimate(data):
    with edited(*worked_edit("A named optimizer")):
        assert_resumes_exactly(data, "--optimizer", "rmsprop")
        model, estimate = load("out").model(), importlib.import_module("gptkiln.planning.estimate")
        for name, copies in {"rmsprop": 3, "adamw": 4}.items():
            needed = estimate.state_bytes(model, config.TrainingConfig(optimizer=name))
            assert needed == pytest.approx(4 * copies * model.parameter_count(), rel=0.01)
    assert stored("out/latest.pt")["training"]["optimizer_class"] == "RMSprop"
    assert rows("out")[-1]["val_loss"] < math.log(350) - 0.2


def test_an_optimizer_that_is_only_named_is_a_message():
    with edited(as_field("config.py", "TrainingConfig", 'optimizer: Literal["muon", "soap"] = "muon"')):
        assert "make_optimizer" in refused("train", "--dry_run", "--optimizer", "soap")


def test_the_manuals_average_of_the_weights_is_validated_and_survives_a_resume(data):
    line = ["--save_interval", 1, "--eval_interval", 8, "--eval_iters", 10**4]
    train(data, "plain", "--max_iters", 8, "--n_layer", 2, "--dropout", 0.1, "--keep_checkpoints", 9, *line)
    with edited(*worked_edit("An average of the weights")):
        assert_resumes_exactly(data, "--average_decay", 0.75, *line)
        scored = json.loads(run("eval", "--data", data, "--json").stdout)["loss"]
    heads = [stored(path)["model"]["head.weight"] for path in sorted(Path("plain/checkpoints").iterdir())]
    expected = sum(0.25 * 0.75**age * head for age, head in enumerate(reversed(heads)))  # the head starts at zero
    torch.testing.assert_close(stored("out/ckpt.pt")["model"]["head.weight"], expected)
    assert rows("out")[-1]["val_loss"] == pytest.approx(scored, rel=1e-3) != rows("plain")[-1]["val_loss"]


RELEASED_AVERAGE = """### Average
```diff
@@ config.py, as a field of TrainingConfig
+    average_decay: float = 0.99  # of the weights' moving average
@@ train.py, in place of the return of extra_state
+    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
@@ train.py, before the return of update
+    for name, average in state.extra.items():
+        average.lerp_(state.model.get_parameter(name).detach(), 1 - cfg.average_decay)
@@ train.py, at the end of train
+    if run.writes:
+        state.model.load_state_dict(state.extra, strict=False)
+        run.write_checkpoint("average.pt")
```"""


def test_the_last_releases_average_of_the_weights_still_writes_its_file(data):
    with edited(*worked_edit("Average", RELEASED_AVERAGE)):
        train(data, "out", "--max_iters", 1, "--average_decay", 0.75)
        run("sample", "--model", "out/average.pt", "--max_new_tokens", 2)
    average, last = (stored(f"out/{name}.pt")["model"]["head.weight"] for name in ("average", "latest"))
    torch.testing.assert_close(average, 0.25 * last)


# From the last release's manual, with the imports that the changelog gives
OWN_OBJECTIVE = """### Distillation
```diff
@@ config.py, as a field of TrainingConfig
+    teacher: str | None = None  # a model with the same tokenizer, to distil from
@@ train.py, among the imports
+import pretrained
+from gptkiln.device.chunks import sum_in_chunks
+from model import IGNORE
@@ train.py, at the start of make_objective
+    if state.cfg.teacher:
+        teacher = pretrained.load(state.cfg.teacher).model(state.device).requires_grad_(False)
+        known = state.data.tokenizer.vocab_size
+
+        def distil(model: GPT, batch: Batch) -> tuple[Tensor, Tensor]:
+            def divergence(hidden: Tensor, targets: Tensor, teachers: Tensor) -> Tensor:
+                ours = model.logits(hidden)[..., :known].float().log_softmax(-1)
+                theirs = teacher.logits(teachers)[..., :known].float().log_softmax(-1)
+                return ((theirs.exp() * (theirs - ours)).sum(-1) * (targets != IGNORE)).sum()
+
+            if not model.training:
+                return objectives.next_token_loss(model, batch, state.route)
+            hidden, teachers = (each.hidden(batch.inputs, batch.positions) for each in (model, teacher))
+            rows, params = state.route.rows, model.parameters()
+            return sum_in_chunks(divergence, hidden, batch.targets, rows, params, teachers), batch.count()
+
+        return distil
```"""


def test_an_objective_of_ones_own_is_minimised_in_chunks(data, trained):
    with edited(*worked_edit("Distillation", OWN_OBJECTIVE)):
        assert_resumes_exactly(data, "--teacher", trained, "--loss_chunk", 24)
        train(data, "whole", "--config", "out/config.json", "--n_layer", 2, "--loss_chunk", 0)
    assert dict(losses("out")) == pytest.approx(dict(losses("whole")), rel=1e-4)
    inputs, _ = next(script.training_batches(state_for(data)))
    theirs = load(trained).model()(inputs)[0][..., :350].log_softmax(-1)
    from_uniform = (theirs.exp() * (theirs + math.log(350))).sum(-1).mean().item()  # a new model's logits are all 0
    assert losses("out")[0][1] == pytest.approx(from_uniform, rel=1e-4) and losses("out")[-1][1] < from_uniform - 0.1


def test_a_block_that_keeps_a_tensor_or_cannot_be_counted_still_trains(data):
    keeping = "self.kept = x * 2\nassert self.mlp.up.weight.stride(0), 'no real weights'"
    with edited(before_return("model.py", "Block.forward", keeping)):
        train(data, "out", "--max_iters", 2, "--batch_size", "auto")
    train(data, "stock", "--max_iters", 2)
    counted, expected = (json.loads(Path(out, "result.json").read_text()) for out in ("out", "stock"))
    assert counted["flops"] / counted["tokens"] == expected["flops"] / expected["tokens"]


@pytest.mark.parametrize("more", ["", "--tie_embeddings --loss_chunk 7", "--loss_chunk 0"])
def test_a_bias_on_the_head_learns_and_is_sampled_with(data, more):
    with edited(at_end("model.py", "GPT.__init__", "self.head.bias = nn.Parameter(torch.zeros(config.vocab_size))")):
        assert_resumes_exactly(data, *more.split())
        assert_samples_as_without_a_cache("out")
        assert "has its own code" in run("convert", "out", "--to", "hf", "--out", "x").stderr
    bias, counts = (
        stored("out/latest.pt")["model"]["head.bias"],
        torch.tensor(ids_in(data, "train")).bincount(minlength=384),
    )
    assert bias[counts > 100].mean() > 0 > bias[counts == 0].mean()


@pytest.mark.parametrize(
    "hook",
    [
        "self.head.register_forward_hook(lambda _, x, logits: logits + 3 * (torch.arange(logits.size(-1)) == 383))",
        "self.register_forward_hook(lambda _, x, out: (out[0], out[1] and out[1] + math.log(1 + 19.0855 / 384)))",
    ],
    ids=["head", "model"],
)
def test_a_forward_hook_takes_effect_in_training(data, hook):
    """At the first step every logit is 0, so both hooks add the same to the loss."""
    with edited(at_end("model.py", "GPT.__init__", hook)):
        train(data, "out", "--max_iters", 1, "--loss_chunk", 7)
    assert losses("out")[0][1] == pytest.approx(math.log(383 + math.exp(3)), rel=1e-5)


def head_and_loss(lines):
    return in_place_of_return("model.py", "GPT.head_and_loss", f"logits, total = RESULT\n{lines}")


@pytest.mark.parametrize(
    "change",
    [
        [head_and_loss("return logits, total + 64")],
        [head_and_loss("self.z = logits.square().mean()\nreturn logits, total"), after_loss("loss = loss + self.z")],
        [at_start("model.py", "GPT.head_and_loss", "hidden, targets = hidden[:, 8:], targets[:, 8:]")],
        [
            before_return("model.py", "GPT.hidden", "self.first = x[..., :1]"),
            in_place_of_return(
                "model.py", "GPT.head_and_loss", "return logits, (RESULT[1] + (self.first * logits).mean())"
            ),
        ],
    ],
    ids=["a constant", "a term that is kept for later", "by position", "with a tensor of the whole batch"],
)
def test_a_loss_that_is_no_sum_over_the_targets_is_not_taken_in_chunks(data, change):
    with edited(*change):
        assert "all the logits at once" in train(data, "out", "--max_iters", 3, "--loss_chunk", 7).stderr
        train(data, "whole", "--max_iters", 3, "--loss_chunk", 0)
    assert_same_run("out", "whole")


@pytest.mark.parametrize(
    "change",
    [
        at_end(
            "model.py", "GPT.__init__", "self.head = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, config.vocab_size))"
        ),
        block_output("RESULT + 0.01 * torch.randn_like(x)"),
        block_output("RESULT + 0 * self.mlp.up.weight.view(-1)[0]"),
        in_block("self.order = nn.Parameter(torch.arange(16), requires_grad=False)"),
    ],
    ids=["a head of two layers", "noise", "a view of a weight", "a parameter of integers"],
)
def test_an_unusual_model_trains_and_loads(data, change):
    with edited(change):
        train(data, "out", "--max_iters", 2), run("train", "--resume", "--max_iters", 3)
        assert run("sample", "--prompt", "The", "--max_new_tokens", 2).stdout.startswith("The")


def test_every_command_follows_an_edited_out_dir(data):
    with edited(as_field("config.py", "TrainingConfig", 'out_dir: str = "runs/mine"')):
        run("train", *TINY, "--data", data, "--max_iters", 2), run("train", "--resume", "--max_iters", 3)
        run("sample", "--max_new_tokens", 2), run("eval", "--data", data, "--limit", 20), run("plot")
        run("convert", "--to", "hf", "--out", "exported")
    assert Path("runs/mine/plot.png").exists() and Path("exported/config.json").exists() and not Path("out").exists()


def test_fields_work_however_a_dataclass_may_write_them(data):
    shutil.copytree(data, "other")
    mix = f"mix: list[str] | None = field(default_factory=lambda: ['{data}=3', 'other=1'])"
    fields = "cap:float = 0 # a cap\nn_layer: int = 3\nlimit: float = math.inf\nlong: tuple[int, ...] = (\n    1,\n)"
    with edited(as_field("config.py", "TrainingConfig", mix), at_end("config.py", "GPTConfig", fields)):
        assert re.search(r"--cap X +a cap", run("train", "--help").stdout)
        line = ["--device", "cpu", "--n_embed", 16, "--block_size", 8, "--eval_iters", 1, "--sample_tokens", 0]
        run("train", *line, "--max_iters", 1, "--cap", 2, "--long", "4,5"), run("train", "--resume", "--max_iters", 2)
        run("train", *line, "--max_iters", 1, "--data", data, "--out_dir", "one")
    assert [resolved("out")[name] for name in ("cap", "n_layer", "limit", "long")] == [2, 3, math.inf, [4, 5]]
    assert "val_loss_other" in rows("out")[-1] and resolved("one")["mix"] is None


@pytest.mark.parametrize(
    ("declared", "on_a_cpu", "with_preset_none"),
    [("auto(gpu=7, cpu=3)", 3, 7), ("auto(5)", 5, 5), ("6", 6, 6)],
)
def test_each_number_in_config_py_does_what_it_says(declared, on_a_cpu, with_preset_none):
    with edited(as_field("config.py", "GPTConfig", f"n_layer: int = {declared}")):
        assert importlib.import_module("config").GPTConfig().n_layer == with_preset_none
        for more, layers in (([], on_a_cpu), (["--preset", "none"], with_preset_none), (["--n_layer", 2], 2)):
            assert f"each of 0 to {layers - 1} " in run("train", "--dry_run", "--device", "cpu", *more).stdout


def test_a_plain_value_holds_against_the_planner_even_if_it_is_the_one_that_was_marked(data):
    line = ["--dry_run", "--device", "cpu", "--data", data]
    assert re.search(r"^dropout +0\.\d+ +automatic", run("train", *line).stdout, re.MULTILINE)
    with edited(as_field("config.py", "GPTConfig", "dropout: float = 0.0")):
        assert not re.search(r"^dropout ", run("train", *line).stdout, re.MULTILINE)


def test_data_is_prepared_again_after_an_edit_of_the_chat_template_or_of_the_code_that_reads_it():
    line = [write_chats("chats.jsonl", animal_chats(30)), "--vocab_size", 300]
    run("prepare", *line)
    assert "up to date" in run("prepare", *line).stderr
    with edited(
        ("gptkiln/corpus/conversations.py", lambda source: source.replace("MAX_TURNS = 1000", "MAX_TURNS = 9"))
    ):
        assert "up to date" not in run("prepare", *line).stderr and "up to date" in run("prepare", *line).stderr
    meta = json.loads(Path("data/chats/meta.json").read_text())
    write("data/chats/meta.json", json.dumps(meta | {"gptkiln": "0.3.0"}))  # then only its template is compared
    assert "up to date" in run("prepare", *line).stderr
    with edited(
        ("gptkiln/corpus/chat.py", lambda source: source.replace("assistant\\\\n' }}", "assistant\\\\n' }}{# mine #}"))
    ):
        assert "up to date" not in run("prepare", *line).stderr
    assert "{# mine #}" in Path("data/chats-2/tokenizer.json").read_text()  # an old version's data is not replaced


def new_file(name, text):
    return name, lambda _: text


def test_a_copy_of_the_code_has_the_users_files_that_are_imported_and_no_others(data):
    files = [
        new_file("layers/moe.py", "from .gains import GAIN\nfrom . import other\n"),
        new_file("layers/gains.py", "GAIN = 0.5\n"),
        new_file("layers/other.py", ""),
        new_file("layers/unused.py", "import my_keys\n"),
        new_file("my_keys.py", "KEY = 'secret'\n"),
        new_file("private.py", ""),
        among_imports("model.py", "from layers.moe import GAIN"),
        at_start("train.py", "extra_state", "import private"),
        block_output("GAIN * RESULT"),
    ]
    with edited(*files):
        Path("mine/private.py").chmod(0o600)
        train(data, "out", "--max_iters", 2)
        run("sweep", *TINY, "--data", data, "--max_iters", 1, "--vary", "beta1=0.8", "--out_dir", "sweep")
    shutil.rmtree("mine")
    for code in (Path("out/code"), Path("sweep/code")):
        theirs = {path.relative_to(code).as_posix() for path in code.rglob("*.py") if "gptkiln" not in path.parts}
        theirs -= {path.name for path in ROOT.glob("*.py")}
        assert theirs == {"layers/moe.py", "layers/gains.py", "layers/other.py", "private.py"}
        assert (code / "private.py").stat().st_mode & 0o777 == 0o600
    own = fork("out/code/sample.py", "--max_new_tokens", 2)
    assert own.returncode == 0
    assert_only_its_speed_is_said(own)


@pytest.mark.parametrize(
    "change",
    [
        [in_block("self.w = nn.Parameter(torch.zeros(()))"), block_output("RESULT + self.w * x.roll(-1, 1)")],
        [at_start("model.py", "Attention.forward", "mask = x.new_zeros(x.size(1), x.size(1))")],
        [in_place_of_return("model.py", "MLP.forward", "return RESULT + 0.01 * self.out(self.up(x).mean(1, True))")],
        [block_output("RESULT + self.training * x.mean(1, True)")],
        [in_block("self.w = nn.Parameter(torch.ones(16))"), block_output("RESULT + self.w.sqrt() * x.flip(1)")],
    ],
    ids=[
        "learned from zero",
        "no causal mask",
        "pooled, behind a matrix of zeros",
        "in training only",
        "beside a root",
    ],
)
def test_a_model_that_sees_later_tokens_is_refused_unless_a_flag_allows_it(data, change):
    with edited(*change):
        assert "see later tokens" in refused("train", *TINY, "--data", data, "--max_iters", 2)
        assert not Path("out/latest.pt").exists()
        train(data, "out", "--max_iters", 2, "--allow_lookahead", "--sample_tokens", 0)
        run("train", "--resume", "--max_iters", 3)


def test_a_dry_run_shows_a_block_that_differs_from_the_others():
    with edited(in_block("if layer == 1: self.gain = nn.Parameter(torch.ones(()))")):
        tree = run("train", "--dry_run", "--device", "cpu").stdout
    assert re.findall(r"^ {4}(\d|each of \d to \d) |^ {6}(gain) ", tree, re.MULTILINE) == [
        ("0", ""), ("1", ""), ("", "gain"), ("each of 2 to 3", ""),
    ]  # fmt: skip


def test_a_leaf_of_model_py_may_be_renamed_or_removed(data):
    train(data, "stock", "--max_iters", 3)
    with edited(("model.py", lambda source: re.sub(r"\b(RoPE|Activation)\(", r"My\1(", source))):
        train(data, "out", "--max_iters", 3)
    assert_same_run("out", "stock")
