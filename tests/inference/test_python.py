"""train.fit, generate and logprobs, as a script or a notebook calls them."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import assert_same_run, prose, rows, run, write

import pretrained
import train
from config import UserError

SMALL = dict(device="cpu", n_layer=1, n_head=2, n_embed=16, block_size=16, batch_size=4, eval_iters=1, sample_tokens=0)


def test_fit_works_twice_in_a_process_and_on_a_thread(data):
    handler = signal.getsignal(signal.SIGINT)
    first = train.fit(data=data, max_iters=8, dropout=0.1, out_dir=Path("a"), preset="none", **SMALL)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(train.fit, data=data, max_iters=8, dropout=0.1, **SMALL).result()
    assert_same_run(first.out_dir, second.out_dir)
    assert (first.status, first.best_val_loss) == ("finished", rows("a")[-1]["val_loss"])
    assert train.fit(out_dir="a", resume=True, max_iters=9).step == 9 and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(learning_rat=1), "did you mean learning_rate"),
        (dict(n_head=3), "divisible"),
        (dict(learning_rate=1), "collapsed"),
    ],
)
def test_a_mistake_in_fit_raises_a_user_error(data, settings, words):
    with pytest.raises(UserError, match=words):
        train.fit(data=data, max_iters=8, **SMALL | settings)


def test_generate_returns_what_sample_py_prints_after_the_prompt(trained):
    lm = pretrained.load(trained)
    for sampling in (dict(temperature=0), dict(seed=3, stop=["."])):
        words = [f"--{name}={value[0] if name == 'stop' else value}" for name, value in sampling.items()]
        printed = run("sample", "--model", trained, "--prompt", "The", "--max_new_tokens", 40, *words).stdout
        assert "The" + lm.generate("The", max_new_tokens=40, **sampling) + "\n" == printed
    with pytest.raises(UserError, match="did you mean temperature"):
        lm.generate("The", temprature=0)


def test_logprobs_has_a_value_for_each_token_and_none_of_the_mass_on_padding(trained):
    lm, text = pretrained.load(trained), prose(20, seed=9)
    ids, found = lm.tokenizer.encode(text), lm.logprobs(text)
    logits = lm.model()(torch.tensor([[lm.tokenizer.eot, *ids[:9]]]))[0][0]
    assert logits.size(-1) > lm.tokenizer.vocab_size and len(found) == len(ids) > lm.config.block_size
    assert found[:10] == pytest.approx(
        logits[:, : lm.tokenizer.vocab_size].log_softmax(-1)[range(10), ids[:10]].tolist(), abs=1e-5
    )
    scored = json.loads(run("eval", "--model", trained, "--text", write("t.txt", text), "--json").stdout)
    assert -sum(found) / len(found) == pytest.approx(scored["loss"], rel=1e-5) and lm.logprobs("") == []


def test_a_checkpoint_loads_in_a_program_that_has_turned_tf32_on(trained):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert pretrained.load(trained).logprobs("The") and torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
