"""One very long conversation among short ones."""

from pathlib import Path

import numpy as np
import pytest
import torch
from chat_support import turns
from support import assert_same_run, random_model, run, stored, write
from test_conversations import jsonl

from config import GPTConfig, TrainingConfig
from gptkiln.common import flags
from gptkiln.common.options import TrainOptions
from gptkiln.corpus import chat
from gptkiln.corpus.tokenizer import from_chars
from gptkiln.device.distributed import Ranks
from gptkiln.training.driver import plan_run
from gptkiln.weights import checkpoint

CONTEXT = 1024
SHORT = [{"prompt": f"Question {number}?", "chosen": "Yes.", "rejected": "No."} for number in range(300)]


def with_long(length):
    return [*SHORT, {"prompt": "Q", "chosen": "x" * length, "rejected": "No."}]


def prepared(records, kind="chat"):
    """Prepares the records for a small model, and returns the flags that tune it on them."""
    tokenizer = chat.ready_for_chat(from_chars([chr(code) for code in range(128)], with_eot=True))
    model = random_model(vocab_size=tokenizer.vocab_size, block_size=CONTEXT, n_layer=1)
    checkpoint.save(Path("model.pt"), model, tokenizer, {})
    files = [write("a.jsonl", jsonl(*records)), "--val", write("v.jsonl", jsonl(*SHORT[:9]))]
    run("prepare", *files, "--format", kind, "--tokenizer", "model.pt")
    return ["--init_from", "model.pt", "--data", "data/a", "--device", "cpu", "--cpu_kernels", "False"]


def plan_of(line):
    return plan_run(flags.parse(line, "", TrainOptions, GPTConfig, TrainingConfig), Ranks())


def plan_for(records, kind="chat"):
    return plan_of(prepared(records, kind))


def sizes(plan):
    return plan.cfg.steps, plan.cfg.global_batch


@pytest.mark.parametrize("kind", ["chat", "preference"])
def test_one_that_is_skipped_changes_nothing_and_one_that_fits_lengthens_only_its_own_batch(kind):
    alone = plan_for(SHORT, kind)
    skipped = plan_for(with_long(3 * CONTEXT), kind)
    assert (skipped.model_config, sizes(skipped)) == (
        alone.model_config,
        sizes(alone),
    ) and alone.model_config.block_size == 128

    fits = plan_for(with_long(900), kind)
    assert sizes(fits) == sizes(alone) and fits.model_config.block_size > 900
    assert alone.has_static_shapes and not fits.has_static_shapes
    rows = fits.data.rows("train", fits.model_config.block_size)
    epoch = [rows.shuffled(0, number, 1) for number in range(len(rows))]
    assert sorted(batch.shape[2] for batch in epoch) == [128] * (len(rows) - 1) + [fits.model_config.block_size]
    assert sum(int((batch[1] >= 0).sum()) for batch in epoch) == fits.data.masks["train"].sum()


def test_a_long_conversation_of_many_turns_is_trained_on_once():
    plan = plan_for([*SHORT, {"messages": turns(*["Q", "A" * 20] * 15)}])
    rows = plan.data.rows("train", plan.model_config.block_size)
    assert (rows.at(np.arange(len(rows)))[1] >= 0).sum() == plan.data.masks["train"].sum()


def test_lengths_with_no_gap_are_packed_together():
    plan = plan_for([{"prompt": "Q", "completion": "x" * int(1.07**number)} for number in range(100)])
    assert plan.model_config.block_size > 512 and plan.has_static_shapes


@pytest.mark.parametrize("kind", ["chat", "preference"])
def test_a_run_with_batches_of_both_lengths_resumes_exactly(kind):
    line = [*prepared(with_long(900)[-20:], kind), "--batch_size", 2, "--log_interval", 1, "--sample_tokens", 0]
    line += ["--schedule", "constant", "--warmup_iters", 0, "--eval_interval", 3]
    run("train", *line, "--max_iters", 6, "--out_dir", "whole")
    run("train", *line, "--max_iters", 3, "--out_dir", "halves")
    run("train", "--out_dir", "halves", "--resume", "--max_iters", 6)
    assert_same_run("whole", "halves")

    # A run from before long examples were packed apart must go on with the sequences that it began with.
    resuming = ["--out_dir", "halves", "--resume", "--max_iters", "9"]
    assert not plan_of(resuming).has_static_shapes
    content = stored("halves/latest.pt")
    del content["training"]["packs_long_examples_apart"]
    torch.save(content, "halves/latest.pt")
    assert plan_of(resuming).has_static_shapes
