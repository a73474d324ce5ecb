"""Every command on the CUDA path, as far as it can be judged without values. `make null-gpu` runs these."""

import gc
import itertools
import json
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers
from chat_support import animal_chats, turns, write_chats
from counters import counts
from fallbacks import watch_fallbacks
from hf_model_support import chat_tokenizer, published
from support import ARCHITECTURES, prose, random_model, refused, rows, run, state_for, steps_of, write
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import train as script
from benchmarks import gpu_memory, step_bytes
from dataset import Batch
from gptkiln.common import flags, project
from gptkiln.device import cuda_graph, fused_ops, routes, runtime, shipped
from gptkiln.inference.decoder import Decoder
from gptkiln.planning import estimate
from gptkiln.training import graphs
from gptkiln.weights import checkpoint
from model import GPT

SHAPE = dict(device="cuda", n_layer=2, n_head=4, n_embed=64, block_size=32, batch_size=4, eval_iters=1, sample_tokens=4)
SMALL = flags.to_arguments(SHAPE | {"preset": ["none"], "dtype": "auto"})
SPEEDRUN = ["--preset", "speedrun", "--ngram_embeddings", "True"]  # or it is left out, for so little text
OPTIMIZERS, PRECISIONS = ("muon", "adamw", "lion"), ("bfloat16", "float16", "float32")
GPT2_SIZE = "--n_layer 12 --n_head 12 --n_embed 768 --block_size 1024 --vocab_size 50257"
EIGHT_GB = 8 * 10**9 // 2**20 - 500  # in MiB, less what a real card's context takes
HAS_BF16 = torch.cuda.get_device_capability()[0] >= 8
# Every pair of an architecture, an optimizer and a precision occurs.
CASES = [
    (architecture, OPTIMIZERS[(row + column) % 3], dtype)
    for (row, architecture), (column, dtype) in itertools.product(enumerate(ARCHITECTURES), enumerate(PRECISIONS))
]


@pytest.fixture(autouse=True)
def as_the_shipped_command(monkeypatch):
    """A command that runs inside pytest then gets a CUDA graph by default, as it does for a user."""
    monkeypatch.setattr(shipped, "why_code_may_differ", lambda: None)


@pytest.fixture(autouse=True)
def with_the_gpu_picked():
    """Every command does this first. The driver has no cuDNN, whose attention an H100 would otherwise take."""
    runtime.pick_device("cuda")


@pytest.fixture
def fallbacks(monkeypatch):
    return watch_fallbacks(monkeypatch)


def resolved(out="out"):
    return json.loads(Path(out, "config.json").read_text())


@pytest.mark.parametrize(("architecture", "optimizer", "dtype"), CASES)
def test_a_run_trains_and_resumes_as_a_graph_and_then_samples_and_scores(
    data, architecture, optimizer, dtype, fallbacks
):
    settings = ARCHITECTURES[architecture] | dict(data=data, optimizer=optimizer, dtype=dtype, dropout=0.1)
    notices = run("train", *SMALL, *flags.to_arguments(settings), "--max_iters", 3, "--cuda_graphs").stderr
    notices += run("train", "--resume", "--max_iters", 5).stderr
    assert resolved()["cuda_graphs"] and rows("out")[-1]["step"] == 5
    assert resolved()["dtype"] == (dtype if HAS_BF16 else dtype.replace("bfloat16", "float16"))
    replays = counts()["replays"]
    notices += run("sample", "--max_new_tokens", 40, "--num_samples", 2, "--top_p", 0.9, "--dtype", dtype).stderr
    assert counts()["replays"] > replays + 30
    assert json.loads(run("eval", "--data", data, "--limit", 200, "--json", "--dtype", dtype).stdout)["tokens"] == 200
    assert fallbacks == [] and "warning:" not in notices, notices


def test_a_new_model_has_its_head_start_on_the_gpu(data):
    run("train", *SMALL, "--data", data, "--max_iters", 2, "--head_start")
    assert resolved()["head_start"] and rows("out")[-1]["step"] == 2


def test_a_speedrun_at_the_default_size_is_a_graph_and_so_is_its_decoding(data, fallbacks):
    notices = run("train", *SPEEDRUN, "--data", data, "--max_iters", 50, "--eval_iters", 1).stderr
    assert resolved()["cuda_graphs"] and resolved()["copy_attention"] and resolved()["n_embed"] == 512
    replays = counts()["replays"]
    run("sample", "--max_new_tokens", 40, "--prompts", write("prompts.txt", "The cat\nA small dog found\n"))
    assert counts()["replays"] > replays + 30 and fallbacks == [], notices


def test_a_speedrun_on_packed_conversations_is_a_few_launches_and_no_sync(data, fallbacks):
    run("prepare", write_chats("chats.jsonl", animal_chats(50)), "--tokenizer", data)
    assert cost_of_steps("chats", 10, *SPEEDRUN, "--block_size", 128) <= 20 and fallbacks == []


def cost_of_steps(data, steps, *more):
    """Launches and replays for each step, as the loop makes them. A sync with the device raises an error."""
    state = state_for(data, *SMALL, "--max_iters", 99, *more)
    update, batches = graphs.graphed(script.update, script.set_learning_rates, state), steps_of(state)
    update(state, next(batches))
    before = counts()
    with cuda_graph.forbidding_syncs(state.runtime.device):
        for batch in itertools.islice(batches, steps):
            update(state, batch)
    after = counts()
    assert after["syncs"] == before["syncs"]
    return (after["launches"] + after["replays"] - before["launches"] - before["replays"]) / steps


@pytest.mark.parametrize(
    ("more", "budget"),
    [
        ("", 20),
        ("--gradient_accumulation_steps 4", 40),
        ("--dropout 0.1 --token_noise 0.1", 40),
        ("--dtype float16", 40),
        ("--gradient_accumulation_steps 4 --dropout 0.1 --dtype float16 --recompute", 40),
    ],
)
def test_a_step_is_a_few_launches_and_no_sync(data, more, budget):
    assert cost_of_steps(data, 10, *more.split()) <= budget


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_an_eager_step_does_not_sync_either(data, dtype):
    assert cost_of_steps(data, 2, "--cuda_graphs", "False", "--dtype", dtype) > 100


@pytest.mark.parametrize("when", ["always", "while recording"])
def test_a_model_that_reads_a_value_back_trains_and_samples_eagerly_and_says_so_once(data, when, monkeypatch):
    real = GPT.logits

    def logits(model, hidden):
        if when == "always" or torch.cuda.is_current_stream_capturing():
            hidden.sum().item()
        return real(model, hidden)

    monkeypatch.setattr(GPT, "logits", logits)
    notices = run("train", *SMALL, "--data", data, "--max_iters", 60, "--dropout", 0.1).stderr
    assert notices.count("training without CUDA graphs") == notices.count("decoding eagerly") == 1
    assert not resolved()["cuda_graphs"] and rows("out")[-1]["step"] == 60


def test_grouped_heads_get_a_fused_kernel_where_there_is_no_flash_kernel():
    q, kv = (
        torch.zeros(4, heads, 2048, 64, device="cuda", dtype=torch.bfloat16 if HAS_BF16 else torch.float16)
        for heads in (8, 2)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        fused_ops.attention(q.requires_grad_(), kv, kv, is_causal=True, enable_gqa=True).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 4 * 8 * 2048 * 2048  # the scores, at one byte each


def test_masked_attention_at_a_length_of_64_is_not_cudnns(data):
    torch.backends.cuda.enable_cudnn_sdp(True)  # as a process starts
    state = state_for(data, *SMALL, "--block_size", 64, "--sliding_window", 16)
    with step_bytes.Traffic() as traffic:
        script.update(state, next(steps_of(state)))
    assert {re.search("cudnn|efficient", name)[0] for name in traffic.calls if "attention" in name} == {"efficient"}


def test_packed_rows_get_a_fused_kernel_and_one_mask_for_all_the_layers():
    model, ids = (
        fused_ops.swap(random_model("llama", n_layer=3, n_embed=64)).cuda().train(),
        torch.zeros(2, 15, device="cuda").long(),
    )
    with step_bytes.Traffic() as traffic, torch.autocast("cuda", torch.bfloat16 if HAS_BF16 else torch.float16):
        model(ids, ids, positions=ids)[1].backward()
    fused = [calls for name, calls in traffic.calls.items() if "efficient_attention" in name]
    assert fused == [3, 3] and traffic.calls["masked_fill_"] == traffic.calls["where"] == 1


@pytest.mark.parametrize(
    ("size", "most_gb"), [("", 13), (GPT2_SIZE, 66), (f"{GPT2_SIZE} --preset speedrun", 1.25 * 65.8)]
)
def test_an_eager_step_moves_few_bytes_outside_its_matmuls(size, most_gb):
    traffic = step_bytes.count(step_bytes.eager_state(size.split(), Path()))
    assert all(traffic.calls[f"{name}_kernel"] for name in ("cross_entropy", "rotate", "swiglu", "swiglu_backward"))
    assert not HAS_BF16 or most_gb / 2 < traffic.outside_arithmetic() / 1e9 <= most_gb


def test_the_losss_chunk_follows_the_cards_memory_and_a_resume_keeps_it(data, monkeypatch):
    line = [*SMALL, "--data", data, "--vocab_size", 151_936, "--max_iters", 1]
    run("train", *line)
    assert resolved()["loss_chunk"] == 8192
    monkeypatch.setattr("gptkiln.device.memory.total_memory", lambda device: 24e9)
    run("train", "--resume", "--max_iters", 2), run("train", *line, "--out_dir", "new")
    assert (resolved()["loss_chunk"], resolved("new")["loss_chunk"]) == (8192, 2048)


def test_muon_iterates_in_sixteen_bits(data):
    assert state_for(data, *SMALL).optimizer.muon_dtype == (torch.bfloat16 if HAS_BF16 else torch.float16)


@pytest.mark.one_capability
def test_only_a_run_that_is_long_enough_is_compiled_and_it_is_then_a_graph_too(data, capsys, fallbacks):
    """Every timing here reads 50 ms."""
    assert not state_for(data, *SMALL, "--max_iters", 1000).runtime.compiled
    assert cost_of_steps(data, 5, "--max_iters", 5000, "--n_kv_head", 2, "--dropout", 0.1) <= 40
    notices = capsys.readouterr().err
    assert notices.count("compiling the model") == 1 and fallbacks == []


@pytest.mark.one_capability
def test_a_compiled_speedrun_on_packed_conversations_is_a_graph_too(data, fallbacks):
    run("prepare", write_chats("chats.jsonl", animal_chats(50)), "--tokenizer", data)
    line = ["--preset", "speedrun", "--block_size", 128, "--compile"]
    assert cost_of_steps("chats", 5, *line) <= 20 and fallbacks == []


@pytest.mark.one_capability
@torch.no_grad()
def test_compiled_decoding_writes_one_position_and_does_not_copy_the_cache():
    model = random_model(block_size=2**16, n_embed=256).cuda().bfloat16()
    decoder = Decoder(model, 1, 2**16, compiled=True)
    assert len(decoder.cache.stores) == 2
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    decoder.advance(torch.zeros(1, dtype=torch.long, device="cuda"))
    assert torch.cuda.max_memory_allocated() - before < 2**16 * 256 * 2  # one layer's keys


def on_a_card(mib, capability, *arguments, monkeypatch):
    monkeypatch.setenv("NULL_MIB", str(mib)), monkeypatch.setenv("NULL_SM", str(capability))
    # The copy gets fresh checksums, so that it counts as shipped even while the scripts are being edited.
    copy = Path("copy").resolve()
    project.write_files(copy)
    subprocess.run([sys.executable, "-m", shipped.__name__], cwd=copy, check=True)
    line = [sys.executable, Path(__file__).with_name("counters.py"), copy / "train.py", *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


def test_the_bare_run_keeps_its_budgets_and_fits_8_gb(monkeypatch):
    major, minor = torch.cuda.get_device_capability()
    totals, notices = on_a_card(EIGHT_GB, 10 * major + minor, monkeypatch=monkeypatch)
    assert totals["launches"] + totals["replays"] <= 120_000 and totals["peak_gb"] <= 4.5
    assert totals["replays"] > resolved()["max_iters"] > 500 and not resolved()["compile"], notices
    assert (resolved()["batch_size"], resolved()["dtype"]) == (32, "bfloat16" if HAS_BF16 else "float16")


@pytest.mark.one_capability
def test_on_a_small_card_the_default_batch_is_accumulated(data, monkeypatch):
    on_a_card(3000, 86, "--data", data, "--max_iters", 60, monkeypatch=monkeypatch)
    assert (resolved()["batch_size"], resolved()["target_batch"], resolved()["cuda_graphs"]) == (16, 32, True)


@pytest.mark.one_capability
def test_batch_size_auto_finds_the_largest_that_fits_when_compiled(data, monkeypatch):
    """Without our kernels, 48 sequences need more memory eagerly than compiled, and the card lies between."""
    line = ["--data", data, "--n_layer", 4, "--block_size", 1024, "--target_batch", 48, "--max_iters", 2]
    line += ["--gpu_kernels", False]
    sizes = []
    for mode in ("False", "True"):
        on_a_card(4450, 86, *line, "--batch_size", "auto", "--compile", mode, monkeypatch=monkeypatch)
        sizes.append(resolved()["batch_size"])
    assert sizes == [24, 48]


def estimated_and_used(data, *more):
    """Returns the bytes that the planner expects a step at the default size to need, and the allocator's peak."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    size = ["--n_layer", 8, "--n_head", 8, "--n_embed", 512, "--block_size", 512, "--batch_size", 32]
    state = state_for(data, *SMALL, *size, "--vocab_size", 4096, *more)
    torch.cuda.reset_peak_memory_stats()
    script.update(state, next(steps_of(state)))
    estimated = estimate.state_bytes(state.model, state.cfg) + estimate.activation_bytes(state.model, state.cfg, 32)
    return estimated, torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("more", ["", "--dtype float16", "--dtype float32", " ".join([*SPEEDRUN, "--dropout 0.1"])])
def test_the_estimate_of_memory_is_a_little_over_the_allocators_peak(data, more):
    estimated, used = estimated_and_used(data, *more.split())
    assert used <= estimated <= 1.15 * used


def test_without_triton_the_estimate_is_not_under(data, monkeypatch, fallbacks):
    with_triton, _ = estimated_and_used(data)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "gptkiln.device.gpu_kernels")
    estimated, used = estimated_and_used(data)
    assert len(fallbacks) == 1 and with_triton < used <= estimated <= 1.25 * used


def test_running_out_of_memory_is_a_message(data):
    line = ["--n_layer", 24, "--n_embed", 1024, "--block_size", 1024, "--batch_size", 128]
    assert "--batch_size 64" in refused("train", *SMALL, "--data", data, *line)


@pytest.mark.parametrize("lora", [[], ["--lora_rank", 4]], ids=["whole", "lora"])
def test_tuning_on_conversations_is_a_graph_too_and_its_result_chats(data, lora, fallbacks):
    run("train", *SMALL, "--data", data, "--max_iters", 1, "--block_size", 128, "--n_kv_head", 2, "--out_dir", "base")
    run("prepare", write_chats("chats.jsonl", animal_chats(50)), "--tokenizer", "base")
    line = ["--init_from", "base", "--block_size", 128, *lora]
    assert cost_of_steps("chats", 10, *line, "--gradient_accumulation_steps", 2) <= 40
    assert cost_of_steps("chats", 10, *line) <= 20
    state = state_for("chats", *SMALL, *line)
    assert 0 < state.route.max_targets < 64 and state.route.kernel
    assert {p.itemsize for p in state.model.parameters() if not p.requires_grad} == ({2} if lora else set())
    notices = run("train", *SMALL, *line, "--mix", "chats=1", "--mix", f"{data}=1", "--max_iters", 60).stderr
    notices += run("train", "--resume", "--max_iters", 62).stderr + run("sample", "--chat", "--prompt", "Hi").stderr
    assert fallbacks == [] and "warning:" not in notices, notices
    run("eval", "--data", "chats")


@pytest.mark.one_capability
def test_a_timed_run_is_timed_as_a_graph_and_fully_decayed(data, monkeypatch, fallbacks):
    replays, real = [], graphs.step_seconds

    def step_seconds(*arguments):
        before, seconds = counts()["replays"], real(*arguments)
        replays.append(counts()["replays"] - before)
        return seconds

    monkeypatch.setattr(graphs, "step_seconds", step_seconds)
    notices = run("train", "--data", data, "--train_minutes", 0.1, "--cuda_graphs").stderr
    assert len(replays) == 2 and min(replays) >= len(graphs.RATE_FACTORS) + 2
    assert "for a run of 0.1 min" in notices and fallbacks == [], notices
    assert rows("out")[-1]["lr"] == 0


@pytest.mark.one_capability
def test_lora_on_the_shape_of_qwen3_1_7b_fits_8_gb(monkeypatch):
    gpu_memory.write_model("Qwen3-1.7B")
    Path("Qwen3-1.7B.pt").rename("base.pt")
    chats = [turns(f"Question {number}", "A long reply. " * 70) for number in range(40)]
    run("prepare", write_chats("chats.jsonl", chats), "--tokenizer", "base.pt")
    line = ["--init_from", "base.pt", "--lora_rank", 16, "--block_size", 1024, "--max_iters", 50, "--eval_iters", 1]
    totals, notices = on_a_card(EIGHT_GB, 86, *line, "--target_batch", 2, monkeypatch=monkeypatch)
    Path("base.pt").unlink()
    print(totals, notices)
    assert resolved()["cuda_graphs"] and rows("out")[-1]["step"] == 50, notices


@pytest.fixture
def chat_model(data):
    run("prepare", write_chats("chats.jsonl", animal_chats(50)), "--tokenizer", data)
    run(
        "train", *SMALL, "--data", "chats", "--max_iters", 1, "--block_size", 128, "--n_kv_head", 2, "--out_dir", "base"
    )
    return ["--init_from", "base", "--block_size", 128]


@pytest.mark.parametrize("lora", [[], ["--lora_rank", 4]], ids=["whole", "lora"])
@pytest.mark.parametrize("kind", ["dpo", "memorize"])
def test_dpo_and_memorizing_with_an_anchor_are_graphs_too(chat_model, kind, lora, fallbacks):
    pairs = [{"prompt": f"Question {number}", "chosen": "Yes.", "rejected": "No, never."} for number in range(50)]
    run("prepare", write("pairs.jsonl", "\n".join(map(json.dumps, pairs))), "--tokenizer", "base")
    name, line = ("pairs", ["--loss_chunk", 800]) if kind == "dpo" else ("chats", ["--memorize"])
    line += [*chat_model, *lora, "--watch", "chats"]
    assert cost_of_steps(name, 10, *line) <= 20
    notices = run("train", *SMALL, "--data", name, *line, "--max_iters", 3, "--cuda_graphs").stderr
    notices += run("train", "--resume", "--max_iters", 4).stderr
    assert resolved()["cuda_graphs"] and fallbacks == [], notices
    assert {"drift", "val_loss_chats", "val_reward_accuracy" if kind == "dpo" else "recalled"} <= rows("out")[-1].keys()
    run("eval", "--data", name)


def test_prompts_of_unequal_length_are_decoded_by_one_graph(chat_model, fallbacks):
    for script_name, flag in (("sample", ["--max_new_tokens", 50, "--chat", "--prompts"]), ("eval", ["--questions"])):
        replays = counts()["replays"]
        run(script_name, "--model", "base", *flag, "chats.jsonl")
        assert counts()["replays"] > replays + 30 and fallbacks == []


class Matmuls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.widths = set()

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        if function.__name__.startswith(("mm", "addmm")):
            self.widths |= {max(x.stride()) for x in arguments if isinstance(x, torch.Tensor) and x.dim() == 2}
        return function(*arguments, **named or {})


@pytest.mark.parametrize("use_kernels", [True, False])
def test_a_vocabulary_of_50257_is_padded_for_the_matmuls(use_kernels):
    dtype, ids = torch.bfloat16 if HAS_BF16 else torch.float16, torch.zeros(16, 16, device="cuda").long()
    model = random_model("gpt2", vocab_size=50257).cuda().train()
    chunked_loss = routes.choose_fast_paths(model, dtype, 50257, use_kernels)
    with Matmuls() as matmuls, torch.autocast("cuda", dtype):
        chunked_loss.loss(model, Batch(ids, ids)).backward()
    assert 50304 in matmuls.widths and not any(width % 8 for width in matmuls.widths)
    assert model.embed.weight.grad.shape == (50257, 32)


def test_packed_conversations_take_variable_length_attention_where_the_card_has_it(chat_model):
    state = state_for("chats", *SMALL, *chat_model)
    with step_bytes.Traffic() as traffic:
        script.update(state, next(steps_of(state)))
    kinds = {re.search("flash|efficient", name)[0] for name in traffic.calls if "attention" in name}
    assert kinds == {"flash" if HAS_BF16 else "efficient"}


def test_a_new_best_is_copied_from_the_gpu_once_and_written_on_another_thread(data, monkeypatch):
    written, real = [], checkpoint.write
    monkeypatch.setattr(checkpoint, "write", lambda *x: (written.append((threading.get_ident(), x[1])), real(*x)))
    run("train", *SMALL, "--data", data, "--max_iters", 1)
    (thread, latest), (_, best) = written
    assert thread != threading.get_ident() and latest["model"] is best["model"] and best["model"]["embed.weight"].is_cpu


def test_batch_size_auto_stays_within_the_card_even_if_the_driver_would_give_more(data, monkeypatch):
    line = [*SMALL, "--n_embed", 512, "--block_size", 512, "--target_batch", 64, "--batch_size", "auto"]
    line += ["--data", data, "--max_iters", 2]
    assert run("train", *line) and resolved()["batch_size"] == 64
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (500 * 2**20, total))
    assert (
        run("train", *line) and 1 < resolved()["batch_size"] < 64 and torch.cuda.get_per_process_memory_fraction() == 1
    )


@pytest.mark.parametrize(
    ("name", "more"), [("gemma3 with a tower", "--lora_rank 4"), ("lfm2", ""), ("granite", "--recompute")]
)
def test_a_model_that_runs_in_transformers_trains_resumes_samples_and_scores(name, more, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # the stub has none, and LFM2 has convolutions
    published(name, "hf")
    run("prepare", write_chats("chats.jsonl", animal_chats(50)), "--tokenizer", "hf")
    run("train", "--init_from", "hf", "--max_iters", 2, "--cuda_graphs", "--sample_tokens", 4, *more.split())
    run("train", "--resume", "--max_iters", 3), run("eval", "--data", "chats")
    run("sample", "--chat", "--prompts", "chats.jsonl", "--max_new_tokens", 4)
    assert rows("out")[-1]["step"] == 3 and resolved()["device"] == "cuda"


@pytest.mark.one_capability
def test_lora_on_the_shape_of_gemma_3_270m_fits_8_gb_at_a_context_of_2048(monkeypatch):
    shape = dict(hidden_size=640, intermediate_size=2048, num_hidden_layers=18, num_attention_heads=4, head_dim=256)
    config = transformers.Gemma3TextConfig(**shape, vocab_size=262_144, num_key_value_heads=1, sliding_window=512)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    model.save_pretrained("hf"), chat_tokenizer().save_pretrained("hf")
    run("prepare", write("a.txt", prose(5000)), "--tokenizer", "hf")
    line = ["--init_from", "hf", "--lora_rank", 16, "--block_size", 2048, "--max_iters", 2, "--sample_tokens", 4]
    totals, notices = on_a_card(EIGHT_GB, 86, *line, monkeypatch=monkeypatch)
    shutil.rmtree("hf")
    print(totals, notices)
    assert rows("out")[-1]["step"] == 2 and resolved()["target_batch"] == 8


@pytest.mark.parametrize("lora", [[], ["--lora_rank", 4]], ids=["whole", "lora"])
def test_a_reward_draws_its_replies_by_a_graph_and_a_teacher_is_part_of_one(chat_model, lora, fallbacks):
    write("mine.py", "def place(completions):\n    return [number % 3 for number in range(len(completions))]")
    line, replays = ["--reward", "mine.py:place", "--questions", "chats.jsonl"], counts()["replays"]
    notices = run("train", *SMALL, *chat_model, *lora, *line, "--max_iters", 3, "--reply_tokens", 9).stderr
    notices += run("train", "--resume", *line, "--max_iters", 4).stderr
    assert counts()["replays"] > replays + 4 * 8 and fallbacks == [], notices
    assert rows("out")[-1]["step"] == 4 and 0.9 < rows("out")[-1]["reward"] < 1.1
    assert cost_of_steps("chats", 10, *chat_model, *lora, "--teacher", "base") <= 20


def test_grpo_records_no_graph_after_its_first_step_and_none_if_told_not_to(chat_model, monkeypatch):
    recorded, real = [], cuda_graph.record_graph
    monkeypatch.setattr(cuda_graph, "record_graph", lambda *given: (recorded.append(given), real(*given))[1])

    def recordings(*more):
        recorded.clear()
        run("train", *SMALL, *chat_model, "--reward", "exact", "--reply_tokens", 4, "--eval_interval", 1, *more)
        return len(recorded)

    assert recordings("--max_iters", 1) == recordings("--max_iters", 3) > 0
    assert recordings("--max_iters", 1, "--cuda_graphs", "False") == 0


@pytest.mark.one_capability
def test_the_micro_batch_leaves_room_for_a_teacher(data, monkeypatch):
    run("train", *SMALL, "--data", data, "--n_embed", 2048, "--block_size", 1024, "--max_iters", 1, "--out_dir", "big")
    line, sizes = ["--data", data, "--n_layer", 2, "--n_embed", 128, "--block_size", 1024, "--max_iters", 2], []
    for more in ([], ["--teacher", "big", "--device", "cuda:0"]):
        on_a_card(2000, 86, *line, *more, monkeypatch=monkeypatch)
        sizes.append((resolved()["batch_size"], resolved()["target_batch"]))
    shutil.rmtree("big")
    assert sizes[1][0] < sizes[0][0] and sizes[1][1] == sizes[0][1]
