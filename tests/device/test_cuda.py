"""What only a GPU can show. `make gpu-check` runs these; GPU_CHECK_DEVICE=cpu rehearses them."""

import json
import os
import shlex
import signal
import statistics
from pathlib import Path

import pytest
import torch
from chat_support import animal_chats, write_chats
from fallbacks import watch_fallbacks
from support import (
    assert_only_its_speed_is_said,
    command_line,
    every_architecture,
    losses,
    random_model,
    rows,
    run,
    running,
    state_for,
    steps_of,
    wait_for,
    write,
)

import train as script
from gptkiln.common.options import Sampling
from gptkiln.device import cuda_graph, runtime, shipped
from gptkiln.inference.decoder import Decoder
from gptkiln.inference.generate import new_tokens

DEVICE = os.environ.get("GPU_CHECK_DEVICE", "cuda")
SMALL = f"--preset none --device {DEVICE} --n_layer 2 --n_head 2 --n_embed 128 --block_size 64".split()
SMALL += ["--batch_size", "8", "--log_interval", "1"]
pytestmark = pytest.mark.skipif(not runtime.is_available(DEVICE), reason="needs a GPU")


@pytest.fixture(autouse=True)
def as_the_shipped_command(monkeypatch):
    """A command that runs inside pytest then gets a CUDA graph by default, as it does for a user."""
    monkeypatch.setattr(shipped, "why_code_may_differ", lambda: None)


@pytest.fixture
def fallbacks(monkeypatch):
    return watch_fallbacks(monkeypatch)


@every_architecture
@torch.no_grad()
def test_graphed_decoding_gives_the_cpus_logits(architecture):
    torch.backends.cuda.matmul.allow_tf32 = False  # training turns it on
    model, ids = random_model(architecture), torch.randint(64, (2, 16))
    expected, ids = model(ids)[0][:, 4:], ids.to(DEVICE)
    decoder = Decoder(model.to(DEVICE), 2, 16, graphed=True)
    assert decoder.uses_cache
    logits = [decoder.prefill(ids[:, :5])] + [decoder.advance(ids[:, t]).clone() for t in range(5, 16)]
    torch.testing.assert_close(torch.stack(logits, 1).cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "more",
    [
        "--compile=False --dtype float16",
        "--compile=False --optimizer lion --recompute --batch_size auto --target_batch 8",
        "--compile --dtype bfloat16 --batch_size 4 --gradient_accumulation_steps 2",
    ],
)
def test_losses_follow_the_cpus(data, more):
    line = [*SMALL, "--data", data, "--max_iters", 12, *more.split()]
    run("train", *line, "--device", "cpu", "--dtype", "float32", "--compile=False", "--out_dir", "cpu")
    run("train", *line)
    assert dict(losses("out")) == pytest.approx(dict(losses("cpu")), rel=0.05)


@pytest.mark.parametrize(
    "more",
    [
        "--compile=False",
        "--compile=False --dtype float16 --dropout 0.1 --batch_size 4 --gradient_accumulation_steps 2",
        "--compile --dropout 0.1",
    ],
)
def test_200_graphed_steps_follow_the_eager_ones(data, more, record_property, fallbacks):
    line = [*SMALL, "--data", data, "--max_iters", 200, *more.split()]
    for graphs in (False, True):
        run("train", *line, "--cuda_graphs", graphs, "--out_dir", graphs)
    eager, graphed = (torch.tensor([loss for _, loss in losses(out)]) for out in ("False", "True"))
    gaps = (graphed / eager - 1).abs()
    speeds = [statistics.median(row["tok_per_sec"] for row in rows(out)) for out in ("False", "True")]
    record_property(more, f"losses within {gaps.max():.1e}; tokens/s {speeds[0]:,.0f} eager, {speeds[1]:,.0f} graphed")
    assert fallbacks == []
    assert gaps[:10].max() < 0.005 and gaps.mean() < 0.02  # rounding differences grow as a run goes on


def test_a_checkpoint_from_the_gpu_raises_no_alarm_on_the_cpu(data):
    run("train", *SMALL, "--data", data, "--max_iters", 100)
    assert_only_its_speed_is_said(run("sample", "--device", "cpu", "--max_new_tokens", 2))


@pytest.mark.skipif(DEVICE != "cuda", reason="only CUDA reports a sync")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_update_never_syncs_with_the_gpu(data, dtype):
    state = state_for(data, *SMALL, "--compile=False", "--dtype", dtype)
    batches = steps_of(state)
    script.update(state, next(batches))
    with cuda_graph.forbidding_syncs(state.runtime.device):
        loss, _ = script.update(state, next(batches))
    assert loss.isfinite()


def test_compiled_bf16_training_stops_resumes_and_samples(data):
    line = [
        *SMALL,
        "--data",
        data,
        *shlex.split("--max_iters 400 --eval_interval 20 --dropout 0.1 --compile --dtype bfloat16"),
    ]
    with running(command_line("train", *line)) as process:
        wait_for(lambda: len(rows("out")) > 25 or process.poll() is not None, 240)
        process.send_signal(signal.SIGTERM)
        notices = process.communicate()[1]
    assert process.returncode == 75, notices
    run("train", "--resume")
    config = json.loads(Path("out/config.json").read_text())
    assert config["compile"] and config["cuda_graphs"] == (DEVICE == "cuda")
    assert [step for step, _ in losses("out")] == list(range(1, 401)) and rows("out")[-1]["val_loss"] < 1.5
    for more in ([], ["--compile"]):
        text = run(
            "sample", "--device", DEVICE, "--dtype", "bfloat16", "--prompt", "The cat", "--temperature", 0, *more
        ).stdout
        assert text.count(" in 19") > 3


@every_architecture
def test_graphed_decoding_of_unequal_prompts_gives_the_cpus_text(architecture):
    torch.backends.cuda.matmul.allow_tf32 = False
    model, prompts, found = random_model(architecture), [[5], [1, 2, 3, 4, 5, 6, 7], [9, 8]], []
    for device in ("cpu", DEVICE):
        decoder = Decoder(model.to(device), 3, 16, graphed=True, ragged=True)
        found.append([*new_tokens(decoder, prompts, 64, Sampling(8, temperature=0), torch.Generator(device))])
    assert found[0] == found[1] and decoder.uses_cache


@pytest.mark.parametrize(
    "more", ["--data pairs", "--data pairs --lora_rank 4", "--data chats --memorize --lora_rank 4"]
)
def test_dpo_and_the_anchor_as_a_graph_follow_the_eager_steps(data, more, fallbacks):
    pairs = [{"prompt": f"Question {number}", "chosen": "Yes.", "rejected": "No, never."} for number in range(50)]
    run("prepare", write_chats("chats.jsonl", animal_chats(50)), "--tokenizer", data)
    run("train", *SMALL, "--data", "chats", "--block_size", 128, "--max_iters", 20, "--out_dir", "base")
    run("prepare", write("pairs.jsonl", "\n".join(map(json.dumps, pairs))), "--tokenizer", "base")
    line = ["--device", DEVICE, "--init_from", "base", "--max_iters", 8, "--log_interval", 1, *more.split()]
    run("train", *line, "--cuda_graphs", "False", "--gpu_kernels", "False", "--out_dir", "eager")
    run("train", *line, "--cuda_graphs")
    assert fallbacks == []
    assert dict(losses("out")) == pytest.approx(dict(losses("eager")), abs=0.03)


@pytest.mark.parametrize("more", ["", "--n_kv_head 1 --recompute"])
def test_packed_conversations_follow_the_masked_ones(data, more):
    run("prepare", write_chats("chats.jsonl", animal_chats(200)), "--tokenizer", data)
    line = [*SMALL, "--data", "chats", "--block_size", 256, "--max_iters", 12, "--cuda_graphs", *more.split()]
    run("train", *line, "--gpu_kernels", "False", "--out_dir", "masked"), run("train", *line)
    assert dict(losses("out")) == pytest.approx(dict(losses("masked")), rel=0.02)
