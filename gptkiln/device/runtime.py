"""Chooses how to run on this hardware: the device, the precision, and whether to use torch.compile and CUDA graphs."""

import contextlib
import importlib.util
import math
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from config import Settings, TrainingConfig, UserError, best_device
from dataset import Batch
from gptkiln.common.messages import first_line, say
from gptkiln.device import memory, shipped
from gptkiln.device.distributed import Ranks
from gptkiln.device.interface import LanguageModel

# Dense 16-bit TFLOP/s with float32 accumulation, from NVIDIA's data sheets, by the name that the driver reports.
PEAK_TFLOPS = {
    "NVIDIA B200": 2250,
    "NVIDIA H200": 989,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA L40S": 362,
    "NVIDIA L4": 121,
    "Tesla T4": 65,
    "NVIDIA GeForce RTX 5090": 209.5,
    "NVIDIA GeForce RTX 4090": 165,
    "NVIDIA GeForce RTX 3090": 71,
}
# The fewest FLOPs in a run for which building the C kernels (cpu_kernels.c) pays off: about two seconds of training.
CPU_KERNEL_FLOPS = 2e11
# The fewest FLOPs in a run for which torch.compile pays off on a CPU without the C kernels: about five minutes.
CPU_COMPILE_MIN_FLOPS = 3e13
CPU_KERNEL_DTYPES = (torch.float32, torch.bfloat16)
GRAPH_STEPS = 50  # the fewest steps in a run for which capturing and checking a CUDA graph pays off
# The most FLOPs in a micro-batch for which a CUDA graph pays off. Above it, kernel launches take little of the time.
GRAPH_MAX_FLOPS = 5e13
# The bytes that each logit takes without the fused loss kernel: 2 for itself, and 4 each for its softmax and two
# gradients.
PLAIN_LOGIT_BYTES = 14
TORCH_INSTALL_URL = "https://pytorch.org/get-started/locally/"


# The device


def is_available(name: str) -> bool:
    """Whether a name such as "cpu" or "cuda:1" is well formed, and this machine has that device."""
    kind, colon, index = name.partition(":")
    if colon and not (index.isascii() and index.isdigit() and index == str(int(index))):
        return False
    return name == "cpu" or (kind == best_device() and int(index or 0) < torch.accelerator.device_count())


def device_for(name: str | None) -> str:
    """Returns the name of the device that --device means for this process. Under torchrun, each rank has its own."""
    name = best_device() if name in (None, "auto") else str(name).lower()
    if name.isdigit():
        name = f"cuda:{name}"
    if name.startswith("cuda") and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    return name


def why_gpu_is_unusable() -> str | None:
    """Returns an explanation if the NVIDIA driver reports a GPU that this build of torch cannot use."""
    if best_device() != "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        gpu_list = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10).stdout
        gpu_name, driver = gpu_list.splitlines()[0].rsplit(", ", 1)
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return None
    if torch.version.cuda:
        cause = f"is built for CUDA {torch.version.cuda} and cannot start on driver {driver}: update the driver, or get"
    else:
        cause = "is a build without CUDA: get"
    return f"there is a GPU ({gpu_name}), but torch {torch.__version__} {cause} the right build at {TORCH_INSTALL_URL}"


def pick_device(name: str | None) -> torch.device:
    """Returns the device that --device means, and makes it current. Raises a UserError if it cannot be used."""
    name = device_for(name)
    if not is_available(name):
        advice = why_gpu_is_unusable() or f"leave the flag out to use {best_device()}"
        raise UserError(f"--device {name} is not available here; {advice}")
    device = torch.device(name)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if device.type == "cuda":
        check_architecture(device)
        turn_off_cudnn_attention()
    return device


def turn_off_cudnn_attention() -> None:
    """Makes attention use PyTorch's flash and memory-efficient kernels, even on an H100, where cuDNN's is the default.

    With a mask, cuDNN's kernel can give NaN gradients at lengths of 64, 192, 320 and so on (pytorch/pytorch#196678).
    cuDNN also builds a new execution plan for each shape, which takes far longer than attention on a short sequence.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def check_architecture(device: torch.device) -> None:
    """Refuses a GPU that this build of torch has no kernels for."""
    major, minor = torch.cuda.get_device_capability(device)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", str(torch.cuda.get_arch_list()))

    def runs_here(kind: str, built_major: str, built_minor: str) -> bool:
        """Machine code ("sm") runs on later GPUs of the same major version, and PTX ("compute") on any later GPU."""
        is_old_enough = (int(built_major), int(built_minor)) <= (major, minor)
        return is_old_enough and (int(built_major) == major or kind == "compute")

    if builds and not any(runs_here(*build) for build in builds):
        raise UserError(
            f"torch {torch.__version__} has no kernels for this {device_name(device)}, whose compute capability is "
            f"{major}.{minor}.\nGet a build that has them at {TORCH_INSTALL_URL}, or pass --device cpu."
        )


# Precision and modes


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8  # is_bf16_supported() also counts emulation
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def training_dtype(name: str, device: torch.device) -> torch.dtype:
    """Returns the dtype of autocast for --dtype. "auto" means the fastest that the device has."""
    if name == "bfloat16" and device.type == "cuda" and not has_native_bf16(device):
        say("this GPU only emulates bfloat16, so using float16")
    elif name != "auto":
        return getattr(torch, name)
    if has_native_bf16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def frozen_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype for storing frozen weights, such as LoRA's base model. `dtype` is the dtype of autocast."""
    return dtype if device.type == "cuda" else torch.float32


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Returns autocast's dtype, or None if it is off."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else contextlib.nullcontext()


@contextlib.contextmanager
def evaluating(model: LanguageModel | nn.Module) -> Iterator[None]:
    """Puts the model in eval mode, and afterwards gives each submodule the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Turns off TF32, which training allows and which keeps only three digits in a float32 matmul."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "tf32":
        yield
        return
    matmul.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32 = True


# What the device can do


def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether gptkiln has custom kernels (cpu_kernels.py or gpu_kernels.py) for this device and dtype."""
    return device.type == "cuda" or (device.type == "cpu" and dtype in CPU_KERNEL_DTYPES)


def has_triton() -> bool:
    """Whether Triton is installed, with the C compiler and the Python headers that it builds its launchers with."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists()
    return bool(importlib.util.find_spec("triton") and has_compiler and has_headers)


def has_graphs(device: torch.device) -> bool:
    """Whether the device supports CUDA graphs."""
    return device.type == "cuda"


def default_loss_chunk(device: torch.device, vocab_size: int, logit_bytes: int = PLAIN_LOGIT_BYTES) -> int:
    """Returns the default for `loss_chunk`, the number of tokens whose logits are in memory at a time.

    On a CPU, a chunk's logits should fit the cache. On a CUDA GPU, they may take a twentieth of the memory.
    """
    if device.type != "cuda" or not torch.cuda.is_available():
        return max(256, (2**21 if device.type == "cpu" else 2**25) // vocab_size)
    tokens_that_fit = memory.total_memory(device) / 20 / (vocab_size * logit_bytes)
    # A power of two from 256 to 16,384. Larger chunks would not make the matmul any faster.
    return 2 ** min(14, max(8, int(math.log2(tokens_that_fit))))


def can_compile(device: torch.device) -> bool:
    """Whether torch.compile works. Only compiling a function reveals a missing C++ compiler, Triton or Python.h."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        say(f"torch.compile does not work here, so running without it ({first_line(error)})")
        return False
    return True


def peak_flops(device_name: str, dtype: torch.dtype) -> float | None:
    """Returns the GPU's peak FLOP/s in 16 bits, or None for float32 or an unknown GPU."""
    known = device_name in PEAK_TFLOPS and dtype != torch.float32
    return PEAK_TFLOPS[device_name] * 1e12 if known else None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


# Small operations that differ between devices


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seed_dropout(device: torch.device, seed: int) -> None:
    """Seeds the default random number generator of this device alone."""
    generator = torch.default_generator if device.type == "cpu" else torch.get_device_module(device.type)
    generator.manual_seed(seed)


def to_device(cpu_tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a CPU tensor to the device. On CUDA the copy is asynchronous, so the CPU can prepare the next batch."""
    return cpu_tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else cpu_tensor.to(device)


def on_device(stacked: np.ndarray, device: torch.device) -> Batch:
    """Turns a (fields, B, T) array into a Batch on the device. The fields are Batch's: inputs, targets and so on."""
    return Batch(*to_device(torch.from_numpy(stacked), device))


# The choices for a run


@dataclass
class Runtime:
    """How this run uses the hardware.

    `set_up` creates it before there is a model. training/autotune.py then fills in the choices that depend on the
    model.
    """

    device: torch.device
    dtype: torch.dtype
    compiled: bool
    cuda_graphs: bool
    ranks: Ranks  # this process's rank and the world size
    cpu_kernels: bool = False  # whether the C kernels in cpu_kernels.c are used
    loss_chunk: int = 0  # the number of tokens whose logits are in memory at a time; 0 means all
    has_unused_parameters: bool = False  # whether any parameter gets no gradient, which DDP must be told

    def __str__(self) -> str:
        parts = [f"{device_name(self.device)} in {self.settings['dtype']}"]
        if self.ranks.size > 1:
            parts.append(f"{self.ranks.size} ranks")
        if self.compiled:
            parts.append("compiled")
        if self.cuda_graphs:
            parts.append("CUDA graphs")
        if self.cpu_kernels:
            parts.append("with custom kernels")
        if self.device.type == "cuda" and self.dtype == torch.float32:
            parts.append("with TF32 matmuls")
        return ", ".join(parts)

    @property
    def settings(self) -> Settings:
        """The values that were chosen for the settings that the user may leave unset."""
        return {
            "compile": self.compiled,
            "cuda_graphs": self.cuda_graphs,
            "cpu_kernels": self.cpu_kernels,
            "dtype": dtype_name(self.dtype),
            "loss_chunk": self.loss_chunk,
        }

    def autocast(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    def scaler(self) -> torch.amp.GradScaler:
        """Returns the loss scaler. It does nothing except in float16, where small gradients would round to zero."""
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    @property
    def muon_dtype(self) -> torch.dtype:
        """The dtype of the Muon optimizer's orthogonalisation: autocast's, except that only CUDA has a fast float16."""
        return torch.float32 if self.dtype == torch.float16 and self.device.type != "cuda" else self.dtype

    def wrap(self, model: nn.Module) -> nn.Module:
        """Returns the module that the training loop calls: the model, wrapped in DDP if there are several ranks."""
        if self.ranks.size > 1:
            return nn.parallel.DistributedDataParallel(model, find_unused_parameters=self.has_unused_parameters)
        return model

    def micro_step(self, model: Any, is_last: bool) -> contextlib.AbstractContextManager:
        """Turns off DDP's all-reduce for all but the last micro-batch of a step."""
        return model.no_sync() if self.ranks.size > 1 and not is_last else contextlib.nullcontext()


def uses_cpu_kernels(cfg: TrainingConfig, device: torch.device, dtype: torch.dtype, run_flops: float) -> bool:
    if device.type != "cpu" or not has_kernels(device, dtype):
        return False
    return run_flops > CPU_KERNEL_FLOPS if cfg.cpu_kernels is None else cfg.cpu_kernels


def uses_cuda_graphs(cfg: TrainingConfig, step_flops: float, is_possible: bool) -> bool:
    """Whether to capture the training step as a CUDA graph.

    training/graphs.py later compares the graph with eager steps, and falls back to eager steps if they differ.
    """
    if cfg.cuda_graphs is not None:
        if cfg.cuda_graphs and not is_possible:
            say("the updates are eager, since a CUDA graph of one needs CUDA, a single rank and batches of one shape")
        return cfg.cuda_graphs and is_possible

    saves_time = cfg.steps >= GRAPH_STEPS and step_flops / cfg.gradient_accumulation_steps < GRAPH_MAX_FLOPS
    if not (is_possible and saves_time):
        return False
    reason = shipped.why_code_may_differ()
    if reason:
        say(
            f"training without CUDA graphs, since {reason}. --cuda_graphs True may be faster, "
            "and is right if every step runs the same operations with the same Python values; see docs/training.md"
        )
    return not reason


def set_up(cfg: TrainingConfig, step_flops: float, ranks: Ranks, static_shapes: bool = True) -> Runtime:
    """Makes the choices that need no model. `static_shapes` says whether every batch has the same shape.

    On a GPU, training/autotune.py may still turn compilation on after timing a step. On a CPU the choice depends on
    FLOPs and not on a timing, so that the same command always gives bit-identical results.
    """
    device = pick_device(cfg.device)
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = True
    dtype = training_dtype(cfg.dtype, device)
    run_flops = step_flops * cfg.steps
    cpu_kernels = uses_cpu_kernels(cfg, device, dtype, run_flops)

    wants_compile = cfg.compile
    if wants_compile is None:
        wants_compile = device.type == "cpu" and static_shapes and not cpu_kernels and run_flops > CPU_COMPILE_MIN_FLOPS
    compiled = wants_compile and can_compile(device)

    can_capture_graph = has_graphs(device) and ranks.size == 1 and static_shapes
    cuda_graphs = uses_cuda_graphs(cfg, step_flops, can_capture_graph)
    return Runtime(device, dtype, compiled, cuda_graphs, ranks, cpu_kernels)
