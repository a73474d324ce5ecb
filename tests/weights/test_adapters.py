"""Adapters as models: PEFT's folders, one LoRA run on top of another, and the base that they all depend on."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from chat_support import animal_chats, write_chats
from support import losses, prose, refused, run, stored, train, write
from test_lora import LORA, base_and_data, unmerged_model
from test_pretrained import saved_by_transformers

import pretrained
from gptkiln.common.project import ROOT
from gptkiln.weights import checkpoint, inheritance, loading

IDS = torch.arange(299, 269, -1)[None]
HERE = ROOT / "tests" / "stored" / "other_kinds"
QUICK = [*LORA, "--max_iters", 2, "--sample_tokens", 0, "--learning_rate", 2e-2, "--block_size", 32]
TOKENS = dict(trainable_token_indices=[289, 3, 280])


def logits(name, ids=IDS):
    saved = pretrained.load(name)
    return saved.model()(ids)[0][..., : saved.tokenizer.vocab_size]


def assert_same(found, expected):
    torch.testing.assert_close(found[..., : expected.size(-1)], expected, atol=2e-4, rtol=0)


def saved_by_peft(family, rows=None, **settings):
    """Every trained tensor is random, since B starts at zero and would hide any fault."""
    saved_by_transformers(family)
    base = transformers.AutoModelForCausalLM.from_pretrained("hf")
    if rows:
        base.resize_token_embeddings(rows, mean_resizing=False)
    settings = dict(r=4, lora_alpha=6, target_modules="all-linear", fan_in_fan_out="gpt2" in family) | settings
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    with torch.no_grad():
        for p in model.parameters():
            p.add_(torch.randn_like(p) * 0.1 * p.requires_grad)
    model.save_pretrained("adapter")
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", dict(target_modules=["q_proj", "v_proj"], layers_to_transform=[1])),
        ("qwen3", dict(use_rslora=True, rank_pattern={"up_proj": 2}, alpha_pattern={r"0\.self_attn\.q_proj": 20})),
        ("qwen3", dict(use_dora=True)),
        ("qwen3", dict(init_lora_weights="pissa")),
        ("qwen2", dict(bias="all", modules_to_save=["embed_tokens", "lm_head", "model.norm"])),
        ("qwen2", dict(target_modules=["embed_tokens", "lm_head", "o_proj"])),
        ("qwen2", TOKENS),
        ("llama3", TOKENS),
        ("llama3", dict(modules_to_save=["lm_head"])),
        ("llama3", dict(modules_to_save=["embed_tokens"])),
        ("llama3", dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
        ("llama3", dict(target_modules=["embed_tokens", "q_proj"])),
        ("llama3", dict(target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True)),
        ("llama3", dict(target_modules=["lm_head"])),
        ("gpt2", {}),
        ("gpt2", dict(bias="lora_only")),
        ("gpt2", dict(target_modules=["c_fc", "wpe"], modules_to_save=["c_attn"])),
    ],
    ids=str,
)
def test_an_adapter_that_peft_saved_gives_its_logits(family, settings):
    theirs = saved_by_peft(family, **settings)
    assert_same(theirs(IDS).logits, logits("adapter"))
    assert (logits("adapter") - logits("hf")).abs().max() > 0.05


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("added", "rows"), [(2, None), (30, 330)], ids=["in spare rows", "in a larger embedding"])
def test_another_trainers_new_tokens_and_template_come_with_its_adapter(added, rows):
    theirs, tokenizer = saved_by_peft("llama3", rows), transformers.AutoTokenizer.from_pretrained("hf")
    tokenizer.add_special_tokens({"eos_token": "<end>", "extra_special_tokens": [f"<{n}>" for n in range(1, added)]})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained("adapter")
    ids, ours = torch.tensor([[5, *range(298, len(tokenizer))]]), loading.load_tokenizer("adapter")
    assert ours.stops == [0, tokenizer.eos_token_id] and ours.chat_template == tokenizer.chat_template
    assert_same(theirs(ids).logits, logits("adapter", ids))
    run("prepare", write_chats("a.jsonl", animal_chats(40)), "--tokenizer", "adapter")
    run("train", *QUICK, "--init_from", "adapter", "--learning_rate", 0, "--block_size", 64)
    assert_same(theirs(ids).logits, logits("out", ids))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, "cannot be applied"),
        ({"use_dora": True}, "cannot be applied"),
        ({"use_rslora": True, "target_modules": ["q_proj"]}, "no place for"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "gone"}, "is an adapter for gone"),
        ({"base_model_name_or_path": "adapter"}, "not a whole model"),
        ({"base_model_name_or_path": "gpt"}, "no place for"),
        ({"base_model_name_or_path": "narrower"}, "does not fit"),
        ({"lora_alpha": "large"}, "cannot be applied"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_a_message(change, words):
    saved_by_peft("qwen3")
    saved_by_transformers("gpt2", "gpt"), saved_by_transformers("qwen2", "narrower")
    path = Path("adapter/adapter_config.json")
    write(path, json.dumps(json.loads(path.read_text()) | change))
    assert words in refused("sample", "--model", "adapter")


def test_a_peft_folder_is_a_model_in_every_command():
    theirs = saved_by_peft("qwen3", target_modules=["q_proj", "down_proj"])(IDS).logits
    run("prepare", write("a.txt", prose(200)), "--tokenizer", "adapter")
    run("sample", "--model", "adapter", "--max_new_tokens", 2), run("eval", "--model", "adapter", "--data", "a")
    run("convert", "adapter", "--to", "hf", "--out", "merged")
    assert_same(theirs, transformers.AutoModelForCausalLM.from_pretrained("merged")(IDS).logits)
    run("train", "--device", "cpu", "--init_from", "adapter", "--max_iters", 1, "--learning_rate", 0)
    assert_same(theirs, logits("out"))
    run("train", *QUICK, "--init_from", "adapter", "--out_dir", "second")
    run("convert", "second", "--to", "peft", "--out", "both")
    both = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("hf"), "both")
    assert_same(both(IDS).logits, logits("second"))


def test_only_an_adapter_that_is_not_plain_lora_needs_peft(monkeypatch):
    saved_by_peft("qwen3", use_dora=True)
    Path("adapter").rename("dora")
    theirs = saved_by_peft("qwen3")(IDS).logits
    monkeypatch.setitem(sys.modules, "peft", None)
    assert_same(theirs, logits("adapter"))
    assert "pip install peft" in refused("sample", "--model", "dora")


def test_a_lora_run_on_top_of_a_dora_adapter_starts_from_it_resumes_and_notices_if_it_changes():
    theirs = saved_by_peft("qwen3", use_dora=True)(IDS).logits
    run("prepare", write("a.txt", prose(200)), "--tokenizer", "adapter")
    run("train", *QUICK, "--init_from", "adapter", "--out_dir", "still", "--learning_rate", 0)
    assert_same(theirs, logits("still"))

    run("train", *QUICK, "--init_from", "adapter", "--max_iters", 4, "--save_interval", 2, "--keep_checkpoints", 9)
    run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000002.pt", "--out_dir", "again")
    assert losses("again") == losses("out")
    assert "use --to hf" in refused("convert", "out", "--to", "peft", "--out", "x")
    run("convert", "out", "--to", "hf", "--out", "merged")
    assert_same(transformers.AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, logits("out"))

    path = Path("adapter/adapter_config.json")
    write(path, json.dumps(json.loads(path.read_text()) | {"lora_alpha": 7}))
    assert "has changed since" in refused("sample")


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_second_lora_stage_starts_from_the_first_needs_only_the_base_and_exports_as_one_adapter(family):
    base_and_data(family, as_chat=True)
    run("train", *QUICK, "--block_size", 64)
    ids = torch.cat([torch.tensor([[300, 301]]), IDS], 1)  # with the new chat tokens
    first, second = logits("out", ids), [*QUICK, "--init_from", "out", "--lora_rank", 2, "--block_size", 64]
    run("train", *second, "--out_dir", "still", "--learning_rate", 0)
    assert_same(logits("still", ids), first)

    run("train", *second, "--max_iters", 4, "--save_interval", 2, "--keep_checkpoints", 9)  # in the first one's place
    shutil.rmtree("out/previous")
    assert not loading.load("out").code_differs
    ours = logits("out/latest.pt", ids)
    assert (ours - first).abs().max() > 0.1
    assert_same(unmerged_model("out")(ids)[0], ours)
    run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000002.pt", "--out_dir", "again")
    assert losses("again") == losses("out")
    assert_same(logits("again/latest.pt", ids), ours)

    notices = run("convert", "out/latest.pt", "--to", "peft", "--out", "adapter").stderr
    theirs = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("hf"), "adapter")
    assert_same(theirs(ids).logits, ours)
    assert_same(logits("adapter", ids), ours)
    assert pretrained.load("adapter").tokenizer.stops == pretrained.load("out").tokenizer.stops
    assert "vLLM refuses" in notices
    run("convert", *shlex.split(notices.splitlines()[-1])[2:])
    assert_same(logits("adapter-merged", ids), ours)


def test_an_adapter_on_top_of_another_from_an_earlier_release_opens_and_resumes():
    """It is a second stage on the LoRA run of format 2. Releases that would drop the first stage must refuse it."""
    for version in ("format_1", "format_2", "format_3_stacked"):
        shutil.copytree(HERE / version, version)
    shutil.rmtree("format_2/run")
    expected, folder = json.loads(Path("format_3_stacked/expected.json").read_text()), "format_3_stacked/run"
    scored = run("eval", "--model", f"{folder}/latest.pt", "--data", "format_2/data", "--json")
    assert json.loads(scored.stdout)["loss"] == pytest.approx(expected["val_loss"], rel=1e-4) and not scored.stderr
    run("train", "--out_dir", folder, "--resume")
    assert [loss for _, loss in losses(folder)] == pytest.approx(expected["losses"], rel=1e-4)
    assert stored(f"{folder}/latest.pt")["format_version"] > 2


@pytest.fixture
def adapted(data):
    """A LoRA run in `out` on a run of our own in `base`. Gives its logits."""
    train(data, "base", "--max_iters", 6, "--block_size", 32)
    run("train", *QUICK, "--init_from", "base", "--data", data)
    return logits("out")


def replace_base():
    """As a new best checkpoint does."""
    saved = loading.load("base")
    saved.weights["final_norm.weight"] = saved.weights["final_norm.weight"] + 1
    checkpoint.save(Path("base/ckpt.pt"), saved.model(torch.device("cpu")), saved.tokenizer, {})


def test_an_adapter_outlives_whatever_becomes_of_the_run_that_it_was_trained_on(adapted, data):
    assert next(Path("out/lora_bases").glob("*/ckpt.pt")).samefile("base/ckpt.pt")  # so it takes no space
    run("convert", "out", "--to", "peft", "--out", "adapter")
    before = logits("base")
    run("train", "--out_dir", "base", "--resume", "--max_iters", 12)
    assert not torch.equal(logits("base"), before)
    assert torch.equal(logits("out"), adapted)
    assert_same(logits("adapter"), adapted)

    shutil.rmtree("base")
    run("train", "--resume_from_checkpoint", "out", "--out_dir", "branch", "--max_iters", 3)
    run("train", "--resume", "--max_iters", 3)
    assert losses("out") == losses("branch")
    longer = logits("out/latest.pt")
    train(data, "out", "--max_iters", 1)  # which moves the LoRA run aside
    assert torch.equal(logits(next(Path("out/previous").glob("*/latest.pt"))), longer)
    shutil.rmtree("out")
    assert torch.equal(logits(Path("branch").rename("elsewhere") / "latest.pt"), longer)


def test_an_adapter_that_kept_no_base_finds_one_that_was_moved_aside(adapted, data):
    shutil.rmtree("out/lora_bases")
    train(data, "base", "--max_iters", 1)
    assert torch.equal(logits("out"), adapted)


def test_an_export_is_kept_as_a_base_even_where_it_cannot_be_linked(trained, data, monkeypatch):
    def no_links(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(os, "link", no_links)
    run("convert", trained, "--to", "hf", "--out", "hf")
    run("train", *QUICK, "--data", data)
    before = logits("out")
    run("convert", "out", "--to", "hf", "--out", "hf")  # over its own base
    assert torch.equal(logits("out"), before)
    assert_same(logits("hf"), before)


def test_a_base_that_is_saved_again_while_a_run_starts_is_not_kept_in_the_old_ones_place(trained, data, monkeypatch):
    shutil.copytree(trained, "base")
    keep_base = inheritance.keep_base
    monkeypatch.setattr(inheritance, "keep_base", lambda *arguments: (replace_base(), keep_base(*arguments)))
    assert "run the command again" in refused("train", *QUICK, "--init_from", "base", "--data", data)
    assert not [path for path in Path("out/lora_bases").rglob("*") if path.is_file()]


def test_a_checkpoint_that_is_replaced_during_an_export_is_read_whole_as_it_was(trained):
    shutil.copytree(trained, "base")
    content = loading.read_source("base").content
    replace_base()
    torch.testing.assert_close(dict(content["model"]), stored(trained / "ckpt.pt")["model"], rtol=0, atol=0)


def test_the_advice_for_an_adapter_of_our_own_run_lets_peft_load_it(trained):
    shutil.copytree(trained, "my base")
    run("prepare", write_chats("a.jsonl", animal_chats(40)), "--tokenizer", "my base")
    run("train", *QUICK, "--init_from", "my base", "--block_size", 64)
    _, command, resizing, *_ = run("convert", "out", "--to", "peft", "--out", "adapter").stderr.splitlines()
    run("convert", *shlex.split(command)[2:])
    base = transformers.AutoModelForCausalLM.from_pretrained("adapter-base")
    base.resize_token_embeddings(int(resizing.partition("(")[2].partition(")")[0]), mean_resizing=False)
    ids = torch.tensor([[350, 5, 351, 9]])
    assert_same(peft.PeftModel.from_pretrained(base, "adapter")(ids).logits, logits("out", ids))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_merged", [True, False])
def test_an_adapter_beside_whole_weights_is_applied_once(is_merged):
    model = saved_by_peft("qwen3")
    expected = model(IDS).logits.detach()[..., :300]
    shutil.copytree("hf", "adapter", dirs_exist_ok=True)
    if is_merged:
        model.merge_and_unload().save_pretrained("adapter")
    assert_same(logits("adapter"), expected)
    shutil.rmtree("hf")
    assert "may or may not include" in refused("sample", "--model", "adapter")
    settings = Path("adapter/adapter_config.json")
    if is_merged:
        settings.unlink()
    else:
        write(settings, json.dumps(json.loads(settings.read_text()) | {"base_model_name_or_path": "."}))
    assert_same(logits("adapter"), expected)


def test_an_exported_adapter_has_a_path_only_where_peft_needs_one(trained, data):
    run("train", *QUICK, "--data", data, "--init_from", trained)
    run("convert", "out", "--to", "peft", "--out", "x")
    places = [str(place).encode() for place in (Path.cwd(), trained)]
    assert [x.name for x in Path("x").iterdir() if any(p in x.read_bytes() for p in places)] == ["adapter_config.json"]
