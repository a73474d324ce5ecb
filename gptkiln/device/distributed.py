"""Training on several GPUs: the processes that torchrun starts, one rank for each GPU, and how they communicate."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from config import UserError, best_device


@dataclass
class Ranks:
    """This process's rank, the world size, and the collective operations between ranks.

    With a single rank nothing is communicated, so callers need no special case for one GPU.
    """

    rank: int = 0
    size: int = 1  # the world size
    cpu_group: Any = None  # a gloo process group, for exchanging small values without waiting for the GPUs

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def minimum(self, *values: int) -> list[int]:
        """Returns the minimum of each value over the ranks."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self.cpu_group)
        return tensor.tolist()

    def any(self, *flags: bool) -> list[bool]:
        """Returns, for each flag, whether any rank has it set."""
        unset_everywhere = self.minimum(*(not flag for flag in flags))
        return [not unset for unset in unset_everywhere]

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, which may be any small Python object."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.cpu_group)
        return values

    def barrier(self) -> None:
        self.minimum(0)

    @contextlib.contextmanager
    def rank_0_first(self) -> Iterator[None]:
        """Rank 0 runs the body of the `with` statement first, and the other ranks run it afterwards."""
        if self.rank > 0:
            self.barrier()
        yield
        if self.rank == 0:
            self.barrier()

    def only_rank_0_prints(self) -> contextlib.AbstractContextManager[Any]:
        """Silences stderr on every rank but 0, for code that would print the same messages on all the ranks."""
        return contextlib.redirect_stderr(io.StringIO()) if self.rank > 0 else contextlib.nullcontext()


@contextlib.contextmanager
def joined_ranks() -> Iterator[Ranks]:
    """Joins the process group if torchrun has started several ranks, and leaves it at the end."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return

    has_nccl = best_device() == "cuda" and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    except RuntimeError as error:
        if not re.search(r"Connection (closed|reset)|Broken pipe|remote process exited", str(error)):
            raise
        raise UserError(
            "another rank has stopped; start again with --resume auto to go on from the last save"
        ) from None
    # This is skipped after an error, because it would then wait for ranks that have exited.
    dist.destroy_process_group()
