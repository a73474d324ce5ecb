import json
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINY, ids_in, prose, refused, run, train, write

import dataset
from config import GPTConfig, TrainingConfig, UserError
from gptkiln.corpus import load
from model import GPT


class Numbered(dataset.Tokens):
    """A split of any length in which each token is its own place."""

    def __init__(self, length):
        self.starts = [0, length]

    def read(self, starts, length):
        return starts[:, None] + np.arange(length)


def numbered_rows(tokens, length):
    return dataset.Dataset(path=Path(), vocab_size=tokens, splits={"train": Numbered(tokens)}).rows("train", length)


def window_starts(tokens, length, seed, first, count):
    return numbered_rows(tokens, length).shuffled(seed, first, count)[0, :, 0]


def test_one_pass_visits_each_window_once_and_the_next_differs():
    rng = random.Random(0)
    for _ in range(40):
        context = rng.randrange(1, 50)
        tokens, seed = context + 1 + rng.choice([0, 3, 200, 5000, 20_000]), rng.randrange(2**63)
        count = max(1, tokens // context - 1)
        first, second = window_starts(tokens, context, seed, 0, 2 * count).reshape(2, count)
        for starts in (first, second):
            assert np.array_equal(np.sort(starts), starts.min() + context * np.arange(count))
            assert starts.min() < context and starts.max() + context < tokens
        assert count < 20 or not np.array_equal(first // context, second // context)


def test_each_pass_has_a_fresh_offset_and_mixes_the_whole_corpus():
    assert len({start % 64 for start in window_starts(640, 64, 0, 0, 900)}) > 30
    starts = window_starts(10**12, 1024, 0, 0, 1000)
    assert np.histogram(starts, 10, (0, 10**12))[0].min() > 60


def test_a_batch_does_not_depend_on_how_it_is_divided():
    whole = window_starts(100_000, 8, 7, 4090, 12)
    assert whole.tolist() == [s for first in (4090, 4094, 4098) for s in window_starts(100_000, 8, 7, first, 4)]


def test_windows_run_across_shards():
    tokens = dataset.Tokens([np.arange(0, 5), np.arange(5, 6), np.arange(6, 6), np.arange(6, 20)])
    assert tokens.read(np.array([0, 3, 5, 12]), 8).tolist() == [list(range(s, s + 8)) for s in (0, 3, 5, 12)]


def test_validation_windows_never_overlap():
    assert numbered_rows(101, 10).evenly_spaced(5).tolist() == [0, 20, 40, 60, 80]
    assert numbered_rows(100, 10).evenly_spaced(50).tolist() == list(range(0, 90, 10))


def test_a_shard_has_the_layout_of_llm_c(data):
    raw = (data / "val_000000.bin").read_bytes()
    assert np.frombuffer(raw[:1024], "<i4").tolist() == [20240520, 1, len(raw[1024:]) // 2] + [0] * 253
    assert np.frombuffer(raw[1024:], "<u2").tolist() == ids_in(data, "val")


def test_a_loop_of_ones_own_trains(data):
    shutil.copytree(data, "data/mine")
    cfg = TrainingConfig()
    model = GPT(GPTConfig(n_layer=1, n_head=2, n_embed=32, block_size=GPTConfig.block_size // 32)).to(cfg.device)
    optimizer = model.configure_optimizers(cfg.weight_decay, 0.01, (cfg.beta1, cfg.beta2), cfg.device)
    batches = dataset.Task.iter_batches(split="train", batch_size=8, max_seq_len=16, device=cfg.device, num_workers=0)
    history = []
    for _, (x, y) in zip(range(60), batches, strict=False):
        logits, loss = model(x, y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
    assert isinstance(optimizer, torch.optim.AdamW) and logits.shape == (8, 16, GPTConfig.vocab_size)
    assert torch.equal(x[:, 1:], y[:, :-1])
    assert history[-1] < history[0] - 4


def refused_data(path, *more):
    message = refused("train", *TINY, "--max_iters", 2, "--data", path, *more)
    assert not Path("out").exists()
    return message


def test_unusable_data_is_a_message_before_training(data):
    assert f"{len(ids_in(data, 'val')):,} tokens, and a context of 4,096" in refused_data(data, "--block_size", 4096)
    assert "no token shards" in refused_data(write("empty/notes.txt", "x").parent)
    shard = shutil.copytree(data, Path("d")) / "train_000000.bin"
    whole = shard.read_bytes()
    write(shard, whole[:-2] + b"\xff\xff")
    assert "id 65,535" in refused_data("d")
    write(shard, whole[:-100])
    assert f"{len(whole) - 100:,} bytes" in refused_data("d")
    shard.unlink()
    assert "missing" in refused_data("d")


def test_a_bad_id_that_the_sample_missed_is_caught_on_the_host(data):
    opened = load.open_data(data)
    opened.splits["train"] = dataset.Tokens([np.full(100, 9999)])
    with pytest.raises(UserError, match="id 9,999"):
        next(dataset.batches(opened.rows("train", 8), 0, 2))


def nanogpt_folder(path):
    text = prose(300)
    chars = sorted(set(text))
    ids = np.array([chars.index(char) for char in text], np.uint16)
    write(f"{path}/train.bin", ids[:-1000].tobytes()), write(f"{path}/val.bin", ids[-1000:].tobytes())
    meta = {"vocab_size": len(chars), "itos": dict(enumerate(chars)), "stoi": {c: i for i, c in enumerate(chars)}}
    write(f"{path}/meta.pkl", pickle.dumps(meta))


def test_nanogpts_data_and_flags_work_as_they_are():
    nanogpt_folder("data/chars")
    line = "--dataset=chars --device=cpu --compile=False --eval_iters=20 --log_interval=1 --block_size=64 "
    line += "--batch_size=12 --n_layer=1 --n_head=4 --n_embd=16 --max_iters=3 --lr_decay_iters=3 --dropout=0.0"
    run("train", *line.split(), "--out_dir=o", "--init_from=scratch", "--wandb_log=False")
    assert run("sample", "--out_dir=o", "--device=cpu", "--start=The", "--init_from=resume").stdout.startswith("The")
    assert json.loads(run("eval", "--model", "o", "--data", "chars", "--json").stdout)["tokens"] == 999


class Trap:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


def test_nothing_in_a_pickle_is_run():
    nanogpt_folder("d")
    write("d/meta.pkl", pickle.dumps({"itos": Trap()}))
    torch.save({"model": Trap()}, "ckpt.pt")
    assert "was not run" in refused_data("d")
    assert "nothing in it was run" in refused("sample", "--model", "ckpt.pt")
    assert not Path("it-ran").exists()


def test_llm_c_shards_are_split_by_name_and_taken_for_gpt2(gpt2):
    for name, first in (("fineweb_val_000000", 0), ("fineweb_train_000001", 100), ("fineweb_train_000002", 200)):
        header = np.array([20240520, 1, 100] + [0] * 253, "<i4")
        write(f"d/{name}.bin", header.tobytes() + np.arange(first, first + 100, dtype="<u2").tobytes())
    assert (ids_in("d", "train"), ids_in("d", "val")) == (list(range(100, 300)), list(range(100)))
    assert load.open_data(Path("d")).tokenizer.fingerprint == gpt2.fingerprint


def test_bare_shards_ask_for_each_flag_that_they_need():
    for number in range(3):
        write(f"d/data0{number}.bin", np.arange(100 * number, 100 * number + 100, dtype="<u2").tobytes())
    assert "--token_dtype" in refused_data("d")
    assert "--tokenizer" in refused_data("d", "--token_dtype", "uint16")
    assert "--vocab_size" in refused_data("d", "--token_dtype", "uint16", "--tokenizer", "none")
    flags = ["--token_dtype", "uint16", "--tokenizer", "none", "--vocab_size", 300]
    assert "200 tokens" in train("d", "out", *flags, "--max_iters", 2).stderr
    run("train", "--resume", "--max_iters", 3)
    assert len(run("sample", "--prompt", "1 2", "--max_new_tokens", 3).stdout.split()) == 5


def test_one_uint32_file_trains_and_is_not_mistaken_for_uint16(data):
    write("train.bin", np.array(ids_in(data, "train"), "<u4").tobytes())
    assert "--token_dtype uint32" in refused_data("train.bin", "--tokenizer", data)
    assert (
        "best val loss"
        in train("train.bin", "out", "--token_dtype", "uint32", "--tokenizer", data, "--max_iters", 2).stdout
    )
