"""What the tests share: made-up text, a tiny run's flags, and ways to call the commands."""

import contextlib
import importlib
import io
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import train as script
from config import GPTConfig, TrainingConfig
from gptkiln.common import flags
from gptkiln.common.options import TrainOptions
from gptkiln.corpus import load
from gptkiln.device.distributed import Ranks
from gptkiln.training.driver import plan_run
from gptkiln.training.trackers import read_log
from model import GPT

ROOT = Path(__file__).resolve().parent.parent
TINY = shlex.split(
    "--device cpu --dtype float32 --n_layer 1 --n_head 2 --n_embed 16 --block_size 16 --batch_size 4 "
    "--log_interval 1 --eval_iters 2 --sample_tokens 4"
)
GPT2 = dict(norm="layernorm", positions="learned", mlp="gelu", qk_norm=False, tie_embeddings=True, init="gpt2")
ARCHITECTURES = {
    "default": {},
    "gpt2": GPT2 | dict(bias=True, mlp="gelu_tanh"),
    "gpt2-untied": GPT2 | dict(tie_embeddings=False),
    "llama": dict(qk_norm=False, n_kv_head=2, bias=True, rope_base=500.0),
    "qwen3": dict(n_kv_head=1, head_size=16, tie_embeddings=True),
    "relu2": dict(mlp="relu2"),
    "qwen2": dict(qk_norm=False, qkv_bias=True, rope_scaling=(8.0, 0.3, 4.0, 48)),
    "mistral": dict(qk_norm=False, sliding_window=4),
    "smollm3": dict(qk_norm=False, layers_without_rope=(1,)),
    "speedrun": dict(copy_attention=True, ngram_embeddings=True, ngram_buckets=96, n_kv_head=2),
    "smol": dict(positions="learned", qk_norm=False, tie_embeddings=True),
}


def prose(sentences, seed=0):
    rng = random.Random(seed)
    who = ["The cat", "A small dog", "Our neighbour", "The old king", "Her sister", "That robot"]
    did = ["found", "painted", "didn't see", "carried", "counted", "sold"]
    what = ["a red kite", "the café's door", "some bread", "the long road home", "an open window"]
    return "".join(
        f"{rng.choice(who)} {rng.choice(did)} {rng.choice(what)} in {rng.randrange(1900, 2000)}.\n"
        for _ in range(sentences)
    )


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def call(script, *arguments):
    """Runs a command in this process. Gives its exit status, its output and its notices."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            importlib.import_module(script).main([str(argument) for argument in arguments])
        except SystemExit as ending:
            status = ending.code
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def run(script, *arguments):
    result = call(script, *arguments)
    assert result.returncode == 0, result.stderr
    return result


def message_of(result):
    assert result.returncode not in (0, None)
    assert "Traceback" not in result.stderr
    message = result.stderr[result.stderr.index("error: ") :].strip()
    assert len(message.splitlines()) <= 2, message
    return message


def refused(script, *arguments):
    return message_of(call(script, *arguments))


def assert_only_its_speed_is_said(sampled):
    assert [line.split()[-1] for line in sampled.stderr.splitlines()] == ["tokens/s"], sampled.stderr


def train(data, out, *more):
    return run("train", *TINY, "--data", data, "--out_dir", out, *more)


def command_line(script, *arguments):
    return [sys.executable, str(ROOT / f"{script}.py"), *map(str, arguments)]


def spawn(script, *arguments, **options):
    """Runs a command in a new interpreter. Where that does not matter, `forked.fork` is much quicker."""
    line = command_line(script, *arguments)
    return subprocess.run(line, capture_output=True, text=True, timeout=200, check=False, **options)


@contextlib.contextmanager
def running(line, **options):
    # A shell's background job ignores SIGINT, and one under nohup SIGHUP. The child would inherit that.
    options["preexec_fn"] = lambda: [signal.signal(s, signal.SIG_DFL) for s in (signal.SIGINT, signal.SIGHUP)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def state_for(data, *more):
    words = [*TINY, "--data", str(data), "--max_iters", "9", *map(str, more)]
    given = flags.parse(words, "", TrainOptions, GPTConfig, TrainingConfig)
    return script.set_up(plan_run(given, Ranks()), Ranks())


def steps_of(state):
    """Yields a run's batches, and counts the steps as its loop does."""
    for batch in script.training_batches(state):
        state.progress.step += 1
        yield batch


def rows(out):
    return read_log(Path(out) / "training_log.csv")


def losses(out):
    return [(row["step"], row["loss"]) for row in rows(out)]


def stored(path):
    return torch.load(path, weights_only=True)


def assert_same_run(a, b):
    assert losses(a) == losses(b)
    for name in ("latest.pt", "ckpt.pt"):
        torch.testing.assert_close(stored(Path(a) / name)["model"], stored(Path(b) / name)["model"], rtol=0, atol=0)


def ids_in(folder, split):
    return np.concatenate(load.open_data(Path(folder)).splits[split].parts).tolist()


def documents_in(folder, split):
    tokenizer = load.open_data(Path(folder)).tokenizer
    ids = np.array(ids_in(folder, split))
    return [tokenizer.decode(part) for part in np.split(ids, np.flatnonzero(ids == tokenizer.eot)) if len(part)]


def random_model(architecture="default", **more):
    """With every weight random, since a block that starts at zero hides any fault in it."""
    torch.manual_seed(0)
    shape = dict(vocab_size=64, block_size=16, n_layer=2, n_head=4, n_embed=32)
    model = GPT(GPTConfig(**shape | ARCHITECTURES[architecture] | more))
    with torch.no_grad():
        for name, p in model.named_parameters():
            p.normal_(float(name.endswith("norm.weight")), 0.2)
    return model.eval()


every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def some_ids(*shape):
    return torch.randint(64, shape, generator=torch.Generator().manual_seed(1))
