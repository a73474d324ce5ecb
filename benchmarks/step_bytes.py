"""Where an eager training step's memory traffic goes: the bytes that each operation reads and writes.

    python -m benchmarks.step_bytes --n_layer 12 --n_head 12 --n_embed 768 --block_size 1024 --vocab_size 50257

Every flag is train.py's. The count needs no values, so the null GPU gives the same one as a real card. It ignores
caches, so it is arithmetic and not a timing. Matmuls and attention are listed apart.
"""

import contextlib
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import train
from gptkiln.common import flags
from gptkiln.device import runtime
from gptkiln.device.distributed import Ranks
from gptkiln.planning import train_flags
from gptkiln.training.driver import plan_run
from gptkiln.training.state import State

ARITHMETIC = re.compile(r"(add|badd)?b?mm_?|.*attention.*")
MOVES_NOTHING = re.compile(r"(new_)?empty.*|_unsafe_view|record_stream|_record_function.*")
ONLY_WRITES = re.compile(r"(new_)?(zeros|ones|full)(_like)?")  # their argument lends its shape or its device
OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_"}  # these do not read their first argument
# How often each of our kernels reads or writes its first argument. Any other argument is passed over once.
PASSES = {"cross_entropy_kernel": 3}


def size(value: Any) -> int:
    """The bytes of the tensors in an argument. A dimension that is only broadcast counts once."""
    tensors = [leaf._values() if leaf.is_sparse else leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    return sum(
        t.itemsize * int(np.prod([n for n, step in zip(t.shape, t.stride(), strict=True) if step])) for t in tensors
    )


class Traffic(TorchDispatchMode):
    """Adds up the bytes and the calls of each of PyTorch's operations."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.calls = Counter[str](), Counter[str]()

    def add(self, name: str, moved: int) -> None:
        self.bytes[name] += moved
        self.calls[name] += 1

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        result, name = function(*arguments, **named or {}), function.overloadpacket.__name__
        if function.is_view or MOVES_NOTHING.fullmatch(name):
            return result
        given = dict(zip((parameter.name for parameter in function._schema.arguments), arguments, strict=False))
        given |= named or {}
        changed = [given.get(x.name) for x in function._schema.arguments if x.alias_info and x.alias_info.is_write]
        read = [value for key, value in given.items() if key != "out" and not (key == "self" and name in OVERWRITES)]
        if name == "embedding":  # it reads only the rows that it returns
            read = [result]
        if name == "index_add_":  # it reads and writes only the rows that it adds to
            read = [given["source"]] * 2
            changed = [given["source"]]
        self.add(name, (0 if ONLY_WRITES.fullmatch(name) else size(read)) + size(changed or result))
        return result

    @contextlib.contextmanager
    def with_triton(self) -> Iterator[None]:
        """Counts Triton's kernels too, which PyTorch does not see."""
        if "triton" not in sys.modules:
            yield
            return
        kernel_class = sys.modules["triton"].JITFunction
        launch = kernel_class.run

        def counted(kernel: Any, *arguments: Any, **named: Any) -> Any:
            name = kernel.fn.__name__
            self.add(name, PASSES.get(name, 1) * size(arguments[0]) + size(arguments[1:]))
            return launch(kernel, *arguments, **named)

        kernel_class.run = counted
        try:
            yield
        finally:
            kernel_class.run = launch

    def outside_arithmetic(self) -> int:
        return sum(moved for name, moved in self.bytes.items() if not ARITHMETIC.fullmatch(name))


def eager_state(arguments: list[str], folder: Path) -> State:
    """A run's state. Without --data it gets random ids, since what the ids are changes no count and no timing."""
    given = flags.parse(["--preset", "none", "--compile", "False", *arguments], __doc__, *train_flags.CLASSES)
    if "data" not in given:
        given = {"data": str(folder), "tokenizer": "none", "vocab_size": 4096, "max_iters": 100} | given
        for name in ("train.bin", "val.bin"):
            np.random.default_rng(0).integers(given["vocab_size"], size=10**7, dtype=np.uint32).tofile(folder / name)
        given["token_dtype"] = "uint32"
    state = train.set_up(plan_run(given, Ranks()), Ranks())
    state.progress.step = 1
    return state


def count(state: State) -> Traffic:
    batches, traffic = train.training_batches(state), Traffic()
    train.update(state, next(batches))  # the first step sets things up
    batch = next(batches)
    with traffic, traffic.with_triton():
        train.update(state, batch)
    return traffic


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        state = eager_state(sys.argv[1:], Path(folder))
        traffic = count(state)
    tokens = state.cfg.global_batch * state.model.config.block_size
    print(f"One step of {tokens:,} tokens, {state.model.parameter_count():,} parameters,", end=" ")
    print(f"on {runtime.device_name(state.device)}\n{'operation':52}{'calls':>6}{'GB':>9}")
    for name, moved in traffic.bytes.most_common(24):
        kind = " (a product or attention)" if ARITHMETIC.fullmatch(name) else ""
        print(f"{(name[:26] + kind):52}{traffic.calls[name]:6}{moved / 1e9:9.2f}")
    print(f"outside matmuls and attention: {traffic.outside_arithmetic() / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
