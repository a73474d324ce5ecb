"""Each setting is decided once, knows its source, and changes only itself."""

import contextlib
import io
import itertools
import json
import random
import re
from pathlib import Path

import pytest
from chat_support import animal_chats, write_chats
from support import TINY, call, losses, prose, refused, rows, run, stored, train, write

from config import GPTConfig, TrainingConfig, UserError
from gptkiln.device.distributed import Ranks
from gptkiln.planning import presets
from gptkiln.planning.rules import apply_rules
from gptkiln.training.driver import plan_run

DEFAULTS = vars(GPTConfig()) | vars(TrainingConfig(device=None))
CHOICES = dict(
    n_layer=[1, 3], n_embed=[48, 96], n_head=[2, 3], n_kv_head=[1], block_size=[32, 64], mlp=["gelu"], dropout=[0.3],
    tie_embeddings=[True], optimizer=["adamw", "lion"], learning_rate=[1e-3], weight_decay=[0.5], min_lr=[1e-6],
    batch_size=[3, 8], gradient_accumulation_steps=[2], target_batch=[24, 32], warmup_iters=[2], lr_decay_iters=[90],
    schedule=["linear"], eval_iters=[3], eval_interval=[7], qk_alpha=[4.0], iters_cap=[50], lora_rank=[2],
)  # fmt: skip
LENGTHS = [{}, {}, {}, {"max_iters": 700}, {"train_tokens": 10**6}, {"epochs": 9.0}, {"train_flops": 1e12}]
LENGTHS += [{"train_minutes": 0.5}, {"train_minutes": 5.0}]


def planned(settings):
    """Every setting of the plan, at a fixed speed of the machine; or the message that refuses it."""
    given = {"dry_run": True, "device": "cpu"} | settings
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            plan = plan_run(given, Ranks())
        plan = apply_rules(plan, 1e11) if plan.minutes else plan
    except UserError as error:
        return str(error)
    return vars(plan.model_config) | vars(plan.cfg)


def from_each_source(settings, rest):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            field = (GPTConfig.__dataclass_fields__ | TrainingConfig.__dataclass_fields__)[name]
            patch.setattr(field, "default", value)
            patch.setattr(field, "metadata", {})  # as if it were written with no auto()
        edited = planned(rest)
    return edited, planned(rest | {"config": str(write("c.json", json.dumps(settings)))}), planned(rest | settings)


@pytest.fixture(scope="module")
def datasets(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    texts = [write(folder / f"{size}.txt", prose(size)) for size in (300, 12_000)]
    for source in (*texts, write_chats(folder / "chats.jsonl", animal_chats(100))):
        run("prepare", source, "--tokenizer", data, "--out", folder / source.stem)
    return [str(data), *(str(path) for path in sorted(folder.iterdir()) if path.is_dir())]


def random_command(rng, datasets, trained):
    settings = {name: rng.choice(CHOICES[name]) for name in rng.sample(sorted(CHOICES), rng.randrange(5))}
    names = ["none", "cpu", "shakespeare-cpu", "shakespeare", "tinystories", "codeparrot", "llama-90m"]
    start = rng.choice([{}, {}, {"preset": [rng.choice(names)]}, {"init_from": str(trained)}])
    return settings | rng.choice(LENGTHS), start | {"data": rng.choice(datasets)}


def test_passing_any_resolved_value_back_gives_the_same_plan(datasets, trained):
    rng, tried = random.Random(0), set()
    for _ in range(40):
        settings, rest = random_command(rng, datasets, trained)
        if isinstance(plan := planned(settings | rest), str):
            continue
        known = {name: value for name, value in plan.items() if value is not None}
        if "train_minutes" in settings:  # its length follows the clock, and is no setting
            del known["max_iters"]
        assert planned(settings | rest | known) == plan
        chosen = [name for name in known if name not in settings | rest and known[name] != DEFAULTS[name]]
        for name in [*rng.sample(chosen, 4), rng.choice(sorted(CHOICES.keys() & known))]:
            assert planned(settings | rest | {name: known[name]}) == plan, (name, settings, rest)
            tried.add(name)
    assert len(tried) > 25


def test_an_edit_a_file_and_a_flag_give_the_same_outcome(datasets, trained):
    rng, refusals = random.Random(1), 0
    for _ in range(50):
        settings, rest = random_command(rng, datasets, trained)
        taken = {name for x in map(presets.find, rest.get("preset", [])) for name in x.base | x.settings}
        taken |= (
            {"max_iters", "epochs", "train_tokens", "train_flops", "train_minutes"} if "max_iters" in taken else {*()}
        )
        taken |= (
            {"target_batch", "gradient_accumulation_steps"} if "preset" in rest else {*()}
        )  # two names for one thing
        taken |= vars(GPTConfig()).keys() - {"dropout", "block_size"} if "init_from" in rest else {*()}
        edit, file, flag = from_each_source({name: x for name, x in settings.items() if name not in taken}, rest)
        assert edit == file == flag, (settings, rest)
        refusals += isinstance(flag, str)
    assert 0 < refusals < 25


def test_a_batch_that_does_not_divide_is_a_message_from_every_source():
    (message,) = set(from_each_source({"batch_size": 12, "target_batch": 32}, {}))
    assert "does not divide" in message


@pytest.mark.parametrize("change", [{"dropout": 0.0}, {"weight_decay": 0.1}, {"optimizer": "adamw"}])
def test_on_a_small_text_a_setting_changes_neither_the_length_nor_the_other_choices(data, change):
    plan = planned({"data": str(data)})
    assert plan["dropout"] > 0 and plan["weight_decay"] > 1 and plan["tie_embeddings"]
    assert planned({"data": str(data)} | change) == plan | change


def test_a_dry_run_and_config_json_give_each_settings_source(data):
    line = [*TINY, "--data", data, "--preset", "shakespeare-cpu", "--config", write("c.toml", "max_iters = 2")]
    line += ["--head_start", False]
    table = run("train", *line, "--dry_run").stdout
    for row in ("n_layer 1 flag", "max_iters 2 file --config c.toml", "beta1 0.6 preset --preset shakespeare-cpu"):
        assert re.search(f"^{row.replace(' ', ' +')}$", table, re.MULTILINE), row
    assert re.search(r"^min_lr +0.0001 +automatic +a twentieth", table, re.MULTILINE) and "beta2" not in table
    run("train", *line), run("train", "--out_dir", "out", "--resume", "--max_iters", 3, "--grad_clip", 2)
    sources = json.loads(Path("out/config.json").read_text())["about"]["sources"]
    assert [sources[name] for name in ("n_layer", "grad_clip", "loss_chunk")] == ["saved", "flag", "automatic"]
    assert sources.keys() == DEFAULTS.keys()


def test_a_plan_cannot_be_changed(data):
    given = {"data": str(data), "dry_run": True}
    plan = plan_run(given, Ranks())
    for change in (lambda: setattr(plan, "cfg", None), lambda: setattr(plan.table["seed"], "value", 1)):
        with pytest.raises(AttributeError):
            change()


@pytest.mark.parametrize("schedule", ["wsd", "cosine"])
def test_a_branch_with_an_earlier_end_decays_from_where_it_is(data, schedule):
    keeping = ["--save_interval", 5, "--keep_checkpoints", 99, "--schedule", schedule, "--sample_tokens", 0]
    train(data, "out", "--max_iters", 40, *keeping)
    for source, step, out, end in [("out", 20, "a", 30), ("a", 25, "b", 28), ("a", 25, "again", 30)]:
        path = f"{source}/checkpoints/step_{step:08d}.pt"
        run("train", "--resume_from_checkpoint", path, "--out_dir", out, "--max_iters", end)
        rates = [row["lr"] for row in rows(out)][step - 1 :]
        drops = [before - after for before, after in itertools.pairwise(rates)]
        assert rates[-1] == 1e-4 and min(drops) > 0 and max(drops) < 2 * sum(drops) / len(drops)
    assert losses("again") == losses("a")


def test_epochs_count_whole_passes_from_the_start_of_the_run():
    run("prepare", write("a.txt", prose(20)), "--tokenizer", "char")
    per_epoch = json.loads(Path("data/a/meta.json").read_text())["train"]["tokens"] // 16 - 1
    train("a", "out", "--epochs", 2)
    assert len(rows("out")) == -(-2 * per_epoch // 4)
    run("train", "--resume", "--epochs", 3)
    assert len(rows("out")) == -(-3 * per_epoch // 4)
    assert "finished at step" in run("train", "--resume", "--epochs", 3).stderr
    assert "only one" in refused("train", *TINY, "--epochs", 1, "--max_iters", 5)


@pytest.mark.parametrize(("change", "row"), [(["--data", "b"], 16), (["--block_size", 32, "--rope_base", 500], 32)])
def test_a_run_goes_on_with_new_data_or_a_longer_context_and_keeps_its_optimizer_and_its_old_best(data, change, row):
    train(data, "out", "--max_iters", 4)
    run("prepare", write("b.txt", prose(100).upper()), "--tokenizer", data)
    best = Path("out/ckpt.pt").read_bytes()
    assert "nothing to do" in refused("train", "--resume", *change)
    new_run = "a new run, from the saved weights and optimizer"
    assert new_run in run("train", "--resume", *change, "--max_iters", 6).stderr
    assert next(Path("out/previous").iterdir()).joinpath("ckpt.pt").read_bytes() == best
    assert new_run not in run("train", "--resume", "auto", *change, "--max_iters", 7).stderr
    assert stored("out/latest.pt")["training"]["optimizer"]["embed.weight.count"] == 7
    assert rows("out")[-1]["tokens"] == 4 * (4 * 16 + 3 * row) and stored("out/ckpt.pt")["figures"]["step"] > 4


def test_a_fine_tune_may_change_ropes_base_and_scaling_and_says_so(data, trained):
    line = ["--device", "cpu", "--data", data, "--init_from", trained, "--max_iters", 1, "--eval_iters", 1]
    notices = run("train", *line, "--rope_base", 5e4, "--rope_scaling", "2,1,4,32", "--block_size", 64).stderr
    assert "block_size 32 -> 64, rope_base 10000.0 -> 50000.0, rope_scaling None -> (2.0, 1.0, 4.0, 32)" in notices
    assert stored("out/ckpt.pt")["config"]["rope_base"] == 5e4
    train(data, "learned", "--max_iters", 1, "--positions", "learned")
    assert "the saved run has 16" in refused("train", "--out_dir", "learned", "--resume", "--block_size", 32)


@pytest.mark.parametrize("source", ["a.txt", "a.jsonl"])
def test_data_with_nothing_held_out_trains_and_says_so_but_is_not_scored_or_swept(source):
    write("a.txt", prose(50)), write_chats("a.jsonl", animal_chats(20))
    run("prepare", source, "--tokenizer", "char", "--val_fraction", 0)
    assert "measured on the training data" in train("a", "out", "--max_iters", 2, "--block_size", 128).stderr
    assert "resuming after step 2" in run("train", "--resume", "--max_iters", 3).stderr
    assert "no validation split" in refused("eval", "--data", "a")
    assert "held-out" in refused("sweep", *TINY, "--block_size", 128, "--vary", "beta1=0.8,0.9", "--out_dir", "s")


def test_a_repeated_command_keeps_what_its_flags_made_of_a_config_file(data, trained):
    write("c.toml", f"max_iters = 50\ntarget_batch = 32\ninit_from = '{trained}'")
    line = [*TINY, "--data", data, "--config", "c.toml", "--resume", "auto", "--init_from", "scratch"]
    line += ["--train_tokens", 512, "--gradient_accumulation_steps", 2]
    assert call("train", *line, "--max_minutes", 1e-9).returncode == 75
    run("train", *line, "--max_minutes", 60), run("train", "--config", "out/config.json", "--out_dir", "again")
    assert losses("again") == losses("out") and rows("out")[-1]["tokens"] == 512 and len(rows("out")) == 4
    assert "saved run has" in refused("train", "--preset", "gpt2", "--resume", "auto")
    run("train", "--resume", "--max_iters", 5, "--batch_size", 2, "--gradient_accumulation_steps", 2)
    assert rows("out")[-1]["tokens"] == 512 + 64
