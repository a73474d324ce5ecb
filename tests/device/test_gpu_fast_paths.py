"""Fast paths that only a GPU takes, replayed on a CPU or with their failure injected."""

import itertools
import threading
from pathlib import Path

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from chat_support import animal_chats, write_chats
from support import TINY, assert_same_run, losses, random_model, refused, run, state_for, steps_of, stored, train
from torch.utils._python_dispatch import TorchDispatchMode

import model
import train as script
from config import UserError
from gptkiln.device import fused_ops, packing, routes, runtime
from gptkiln.inference.decoder import Decoder
from gptkiln.training import saving
from gptkiln.weights import checkpoint

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def test_choosing_a_gpu_turns_off_cudnns_attention(monkeypatch):
    monkeypatch.setattr(runtime, "is_available", lambda name: True)
    monkeypatch.setattr(runtime, "check_architecture", lambda device: None)
    torch.backends.cuda.enable_cudnn_sdp(True)
    runtime.pick_device("cuda")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_decoding_under_autocast_keeps_its_cache():
    with torch.autocast("cpu", torch.bfloat16):
        assert Decoder(random_model(n_layer=6, n_embed=64), 3, 16, ragged=True).uses_cache


@pytest.mark.parametrize("mask_shape", [(1, 50), (2, 1, 1, 50)])
def test_one_token_attends_with_shared_keys_and_a_mask_without_copying_the_cache(mask_shape, monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            result = function(*arguments, **named or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) and not function.is_view else 0)
            return result

    monkeypatch.setattr(fused_ops, "has_fused_gqa", lambda q, masked: False)  # as on CUDA
    q, (k, v), mask = torch.randn(2, 6, 1, 8), torch.randn(2, 2, 2, 50, 8), torch.randn(mask_shape)
    with Largest() as largest:
        found = fused_ops.attention(q, k, v, mask, enable_gqa=True)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True))
    assert largest.size < k.numel()


@pytest.fixture
def packed_calls(data, monkeypatch):
    """Stands in for the GPU's variable-length kernel, and prepares conversations."""
    calls = []

    def one_at_a_time(q, k, v, starts, longest):
        calls.append(starts)
        assert starts[0] == 0 and starts[-1] == len(q) and starts.diff().max() <= longest
        parts = ([t[a:b].transpose(0, 1) for t in (q, k, v)] for a, b in itertools.pairwise(starts.tolist()) if a < b)
        found = [F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True) for x in parts]
        return torch.cat(found, 1).transpose(0, 1).contiguous()

    monkeypatch.setattr(packing, "has_kernel", lambda device, dtype: True)
    monkeypatch.setattr(packing, "variable_length_attention", one_at_a_time)
    run("prepare", write_chats("chats.jsonl", animal_chats(40)), "--tokenizer", data)
    return calls


@pytest.mark.parametrize("more", ["", "--n_kv_head 1 --recompute", "--sliding_window 9"])
def test_packed_conversations_train_the_same_with_variable_length_attention(packed_calls, more):
    line = ["--block_size", 160, "--max_iters", 4, "--init", "gpt2", *more.split()]
    train("chats", "masked", *line, "--gpu_kernels", "False")
    assert not packed_calls
    train("chats", "out", *line)
    assert dict(losses("out")) == pytest.approx(dict(losses("masked")), rel=1e-5)
    assert any(starts[-1] == 4 * 160 for starts in packed_calls) == ("window" not in more)


def test_a_mask_that_an_edit_changes_later_stops_the_run_and_is_never_ignored(packed_calls, monkeypatch):
    state, real = state_for("chats", "--block_size", 160), model.attention_mask
    script.update(state, next(steps_of(state)))
    monkeypatch.setattr(model, "attention_mask", lambda *x: real(*x) if x[1].dim() == 1 else real(*x) - 1e-3)
    with pytest.raises(RuntimeError, match="--gpu_kernels False"):
        script.update(state, next(steps_of(state)))
    assert state_for("chats", "--block_size", 160).route.max_examples is None


def test_saves_that_are_written_behind_training_hold_their_own_step(data, monkeypatch):
    line = ["--max_iters", 6, "--eval_interval", 2, "--save_interval", 2, "--keep_checkpoints", 9]
    train(data, "plain", *line)
    moved_on, real_write, real_update, signatures = threading.Event(), checkpoint.write, script.update, []

    def update(state, batch):
        result = real_update(state, batch)
        if state.progress.step == 3:
            moved_on.set()
        return result

    monkeypatch.setattr(saving, "writes_in_background", lambda device, content: True)
    monkeypatch.setattr(script, "update", update)
    monkeypatch.setattr(
        checkpoint, "write", lambda path, x: (moved_on.wait(60), signatures.append(x["signature"]), real_write(path, x))
    )
    train(data, "out", *line)
    assert_same_run("out", "plain")
    ours, plain = (stored(f"{out}/checkpoints/step_00000002.pt") for out in ("out", "plain"))
    torch.testing.assert_close(ours["training"]["optimizer"], plain["training"]["optimizer"], rtol=0, atol=0)
    torch.testing.assert_close(ours["model"], plain["model"], rtol=0, atol=0)
    assert signatures[0] is signatures[1] and "training" not in stored("out/ckpt.pt")  # both files had one copy


def test_a_save_that_fails_behind_training_ends_the_run_with_its_message(data, monkeypatch):
    def write(path, content):
        raise UserError("cannot write latest.pt: No space left on device")

    monkeypatch.setattr(saving, "writes_in_background", lambda device, content: True)
    monkeypatch.setattr(checkpoint, "write", write)
    assert "No space left" in refused("train", *TINY, "--data", data, "--max_iters", 1)
    assert not Path("out/result.json").exists()


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((6, 1), ["sm_75", "sm_90", "sm_120", "compute_120"], False),
        ((12, 0), ["sm_75", "sm_90"], False),
        ((12, 0), ["sm_75", "compute_90"], True),
        ((8, 9), ["sm_86", "sm_90a"], True),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_a_card_that_torch_has_no_kernels_for_gets_a_message(capability, built, runs, monkeypatch):
    monkeypatch.setattr(runtime, "is_available", lambda name: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GTX 1080")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    if runs:
        assert runtime.pick_device("cuda") == CUDA
    else:
        assert "no kernels for this GTX 1080" in refused("sample", "--device", "cuda")


def test_float32_on_a_gpu_says_that_it_is_tf32_and_an_rtx_5090_has_a_peak(data, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    assert "TF32" in str(runtime.Runtime(CUDA, torch.float32, False, False, state_for(data).ranks))
    assert runtime.peak_flops("NVIDIA GeForce RTX 5090", torch.bfloat16) == 209.5e12


def test_a_compiled_backward_pass_keeps_float32_where_the_eager_one_does(monkeypatch):
    def exact(x):
        with torch.autocast("cpu", enabled=False):
            return (x @ x).sum()

    monkeypatch.setattr(torch._functorch.config, "backward_pass_autocast", "same_as_forward")
    routes.compile_loss(random_model())
    x = torch.randn(8, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        found = [function(x) for function in (exact, torch.compile(exact, backend="aot_eager"))]
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in found))


def test_decoding_works_in_inference_mode_and_a_frozen_weight_that_is_written_to_is_read_anew():
    gpt, ids = fused_ops.swap(random_model()).requires_grad_(False), torch.ones(1, 3, dtype=torch.long)
    with torch.autocast("cpu", torch.bfloat16):
        with torch.inference_mode():
            assert Decoder(gpt, 1, 16).uses_cache
        assert gpt(ids)[0].any()
        gpt.head.weight.data.zero_()
        assert not gpt(ids)[0].any()
