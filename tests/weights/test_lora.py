import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from chat_support import animal_chats, write_chats
from forked import fork
from support import assert_same_run, losses, prose, refused, rows, run, stored, write
from test_pretrained import saved_by_transformers

import train as script
from gptkiln.common import flags
from gptkiln.device.distributed import Ranks
from gptkiln.planning import train_flags
from gptkiln.training.driver import plan_run
from gptkiln.weights import loading

IDS = torch.arange(300, 260, -1)[None] % 290
LORA = [
    "--device",
    "cpu",
    "--init_from",
    "hf",
    "--lora_rank",
    4,
    "--block_size",
    64,
    "--batch_size",
    2,
    "--eval_iters",
    1,
]
LORA += ["--max_iters", 8, "--learning_rate", 3e-3, "--log_interval", 1, "--sample_tokens", 4]


def base_and_data(family, as_chat):
    saved_by_transformers(family)
    source = write_chats("a.jsonl", animal_chats(40)) if as_chat else write("a.txt", prose(200))
    run("prepare", source, "--tokenizer", "hf")


def unmerged_model(out):
    given = flags.parse(["--out_dir", out, "--resume"], "", *train_flags.CLASSES)
    return script.set_up(plan_run(given, Ranks()), Ranks()).model.eval()


@pytest.mark.parametrize(
    ("family", "as_chat"), [("qwen3", False), ("gpt2", False), ("qwen2", True), ("gpt2", True), ("llama-biased", True)]
)
def test_peft_gives_our_logits_and_merged_and_unmerged_agree(family, as_chat):
    base_and_data(family, as_chat)
    run("train", *LORA)
    saved = loading.load("out")
    size, ids = (
        saved.tokenizer.vocab_size,
        torch.cat([torch.tensor([saved.adapter.trained_rows], dtype=torch.long), IDS], 1),
    )
    ours = saved.model(torch.device("cpu"))(ids)[0][..., :size]
    torch.testing.assert_close(unmerged_model("out")(ids)[0][..., :size], ours, atol=1e-4, rtol=0)
    run("convert", "out", "--to", "peft", "--out", "adapter"), run("convert", "out", "--to", "hf", "--out", "merged")
    base = transformers.AutoModelForCausalLM.from_pretrained("hf")
    assert (base(ids).logits[..., :size] - ours).abs().max() > 0.1 and bool(saved.adapter.trained_rows) == as_chat
    for theirs in (
        peft.PeftModel.from_pretrained(base, "adapter"),
        transformers.AutoModelForCausalLM.from_pretrained("merged"),
    ):
        torch.testing.assert_close(theirs(ids).logits[..., :size], ours, atol=1e-4, rtol=0)


def test_only_the_adapter_and_the_new_markers_learn_and_are_stored(trained):
    shutil.copytree(trained, "hf")
    run("prepare", write_chats("a.jsonl", animal_chats(40)), "--tokenizer", "hf")
    run("train", *LORA)
    content, before, after = stored("out/latest.pt"), loading.load("hf").weights, loading.load("out").weights
    assert len(content["model"]) == 2 * 7 + 2
    assert {name.rpartition(".")[0] for name in content["training"]["optimizer"]} == content["model"].keys()
    assert content["adapter"]["trained_rows"] == [350, 351]
    for table in ("embed.weight", "head.weight"):
        assert after[table][:350].equal(before[table][:350]) and not after[table][350].equal(after[table][351])
    assert after["final_norm.weight"].equal(before["final_norm.weight"])
    assert rows("out")[-1]["val_loss"] < content["training"]["initial_val_loss"]


def test_a_lora_run_resumes_exactly_and_is_the_same_on_two_ranks():
    base_and_data("qwen3", as_chat=True)
    run("train", *LORA, "--save_interval", 3, "--keep_checkpoints", 9)
    assert not loading.load("out/checkpoints/step_00000003.pt").code_differs
    run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000003.pt", "--out_dir", "again")
    assert_same_run("out", "again")
    assert fork("train", *LORA, "--batch_size", 1, "--out_dir", "ranks", ranks=2).returncode == 0
    assert dict(losses("ranks")) == pytest.approx(dict(losses("out")), rel=1e-3)
    assert "lora_rank is 4" in refused("train", "--resume", "--lora_rank", 8)


def test_a_missing_or_changed_base_is_a_message():
    base_and_data("qwen3", as_chat=False)
    run("train", *LORA)
    Path("hf").rename("moved")
    assert "is an adapter for" in refused("sample")
    model = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree("moved", "hf"))
    model.model.norm.weight.data[0] += 1e-6
    model.save_pretrained("hf")
    for line in (["sample"], ["train", "--resume"]):
        assert "has changed since the adapter" in refused(*line)


def test_mistakes_with_lora_are_messages(trained, data):
    shutil.copytree(trained, "out")
    line = ["--device", "cpu", "--data", data, "--lora_rank", 2]
    assert "--init_from" in refused("train", *line)
    assert "another --out_dir" in refused("train", *line, "--init_from", "out")
    assert "--lora_rank" in refused("convert", "out", "--to", "peft", "--out", "x")
    assert "of which 1,280 learn" in run("train", *line, "--init_from", "out", "--out_dir", "b", "--dry_run").stdout
