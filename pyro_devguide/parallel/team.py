"""The processes of a job, and the few ways in which they talk."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pyro_devguide.errors import first_line, raise_if_machine_fault

T = TypeVar("T")

TIMEOUT = 300.0
"""Seconds that a rank waits for a silent one. The others may be compiling for much of that."""

_POLLING = 0.005  # Seconds.


class RankLostError(RuntimeError):
    """Another process of a data-parallel job has ended, or has stopped answering."""


@dataclass(frozen=True)
class Team:
    """This process's place among the ranks. All ranks must call the same methods in turn.

    A team of one talks to nobody, so code need not ask whether it runs in parallel.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, timeout: float | None = None) -> Team:
        """The default process group, which is started if a launcher such as torchrun asks."""
        if not (dist.is_available() and dist.is_initialized()):
            if int(os.environ.get("WORLD_SIZE", "1")) == 1:
                return ALONE
            _start_group(timeout or TIMEOUT)
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def carrier(self, device: torch.device) -> torch.device:
        """Where a tensor from ``device`` must be for the group to carry it."""
        served = {pair.partition(":")[0] for pair in dist.get_backend_config().split(",")}
        if device.type in served:
            return device
        return torch.device("cpu" if "cpu" in served else min(served))

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks. It overwrites ``tensor`` if that can be carried as it is."""
        if self.size == 1:
            return tensor
        carried = tensor.to(self.carrier(tensor.device)).contiguous()
        self._talk(_add_up, carried)
        return carried.to(tensor.device)

    def largest(self, number: int) -> int:
        if self.size == 1:
            return number
        carried = torch.tensor(number, device=self.carrier(torch.device("cpu")))
        self._talk(dist.all_reduce, carried, dist.ReduceOp.MAX)
        return int(carried)

    def gather(self, item: T) -> list[T]:
        """Every rank's picklable ``item``, in order."""
        items = [item] * self.size
        if self.size > 1:
            self._talk(dist.all_gather_object, items, item)
        return items

    def first(self, make: Callable[[], T]) -> T:
        """Call ``make`` on rank 0 alone. Every rank gets its result, or its error."""
        with self.together():
            box: list[Any] = [make() if self.leads else None]
        if self.size > 1:
            self._talk(dist.broadcast_object_list, box, 0)
        return box[0]

    @torch.no_grad()
    def copy_first(self, tensors: Iterable[Tensor]) -> None:
        """Give tensors the values that they have on rank 0."""
        alike: dict[Any, list[Tensor]] = {}
        for tensor in tensors if self.size > 1 else ():
            alike.setdefault(tensor.dtype, []).append(tensor)
        for group in alike.values():
            device = self.carrier(group[0].device)
            flat = torch.cat([tensor.reshape(-1).to(device) for tensor in group])
            self._talk(dist.broadcast, flat, 0)
            for tensor, part in zip(group, flat.split([t.numel() for t in group]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises an error on any rank, it does on all. The block must not talk."""
        try:
            yield
        except Exception as error:
            self.raise_any(error)
        else:
            self.raise_any(None)

    def raise_any(self, error: Exception | None) -> None:
        """Raise this rank's error, or else that of the first rank which has one."""
        if isinstance(error, RankLostError):
            raise error
        errors = self.gather(error if error is None or self.size == 1 else _portable(error))
        if error is not None:
            raise error
        for rank, other in enumerate(errors):
            if other is not None:
                other.add_note(f"Raised on rank {rank}.")
                raise other

    def _talk(self, collective: Callable[..., Any], *args: Any) -> None:
        if isinstance(args[0], Tensor) and _uses_nccl(args[0].device):
            _require_a_gpu_each(self, args[0].device)
        try:
            collective(*args)
        except RuntimeError as error:
            raise_if_machine_fault(error)
            raise RankLostError(
                f"Rank {self.rank} lost contact with another rank, which has ended or did not "
                f"answer in time. Torch said: {first_line(error)}"
            ) from error


ALONE = Team()


def _uses_nccl(device: torch.device) -> bool:
    return device.type != "cpu" and f"{device.type}:nccl" in dist.get_backend_config()


@cache
def _require_a_gpu_each(team: Team, device: torch.device) -> None:
    """NCCL refuses ranks that share a GPU, with an error that reads like a lost rank."""
    uuid = torch.get_device_module(device).get_device_properties(device).uuid
    places = team.gather((socket.gethostname(), str(uuid)))
    for rank, place in enumerate(places):
        if (first := places.index(place)) != rank:
            raise RuntimeError(
                f"Ranks {first} and {rank} are on the same GPU of {place[0]}, and NCCL needs one "
                "for each. Start no more ranks on a machine than it has GPUs and put the data on "
                "cuda:$LOCAL_RANK, or keep the data on the CPU."
            )


def _add_up(tensor: Tensor) -> None:
    """Poll for a moment before sleeping: an idle core can take a millisecond to wake."""
    work = dist.all_reduce(tensor, async_op=True)
    if tensor.is_cpu and hasattr(os, "sched_yield"):
        deadline = time.perf_counter() + _POLLING
        while not work.is_completed() and time.perf_counter() < deadline:
            os.sched_yield()
    work.wait()


def _start_group(timeout: float) -> None:
    # Imported later, as Inductor does, it would keep the group as a default argument. Gloo's
    # threads would then outlive Python, and now and then abort the process as it exits.
    with suppress(ImportError):
        importlib.import_module("torch.distributed.nn")
    backend, gpu = "gloo", int(os.environ.get("LOCAL_RANK", "0"))
    if torch.cuda.is_available() and dist.is_nccl_available():
        backend = "cpu:gloo,cuda:nccl"  # NCCL starts only if a tensor on a GPU is sent.
        if gpu < torch.cuda.device_count():
            torch.cuda.set_device(gpu)
    try:
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    except (RuntimeError, ValueError) as error:
        raise RankLostError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the ranks could not meet: {error}"
        ) from error
    atexit.register(_end_group)


def _end_group() -> None:
    gc.collect()  # The frames of a caught error may still hold the group.
    if dist.is_initialized():
        dist.destroy_process_group()


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
