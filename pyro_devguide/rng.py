"""Draw random numbers without disturbing the user's streams."""

from __future__ import annotations

import hashlib
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch._C import DisableTorchFunction, _DisableFuncTorch, _DisableTorchDispatch


def generator_states(devices: Iterable[torch.device] | None = None) -> Callable[[], None]:
    """Return a function that puts the generators of the CPU and ``devices`` back as they are now.

    By default the devices are all those of an accelerator that is in use.
    """
    accelerators = _in_use() if devices is None else _accelerators(devices)
    states = {d: torch.get_device_module(d).get_rng_state(d) for d in accelerators}
    host_state = torch.get_rng_state()

    def rewind() -> None:
        for device, state in states.items():
            torch.get_device_module(device).set_rng_state(state, device)
        torch.set_rng_state(host_state)

    return rewind


def position() -> bytes:
    """A value that changes whenever one of torch's default generators is used or seeded."""
    with DisableTorchFunction(), _DisableTorchDispatch(), _DisableFuncTorch():
        states = [torch.get_device_module(d).get_rng_state(d) for d in sorted(_in_use(), key=str)]
        return b"".join(state.numpy().tobytes() for state in (torch.get_rng_state(), *states))


def host_position() -> tuple:
    """The same for the global generators of Python and NumPy."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


class Loans:
    """Lets a recording tell our own rewinds, which leave no mark, from those of a model."""

    returned_at = b""


@contextmanager
def borrowed_generators(devices: Iterable[torch.device] | None = None) -> Iterator[None]:
    """Draws inside this block leave no mark on the run, so a seed still reproduces it."""
    rewind = generator_states(devices)
    try:
        yield
    finally:
        rewind()
        Loans.returned_at = position()


@contextmanager
def private_rng(*devices: torch.device, seed: int | None = None) -> Iterator[None]:
    """Borrow the generators of the CPU and ``devices``, and perhaps seed them."""
    with borrowed_generators(devices):
        if seed is not None:
            seed_rng(devices, seed)
        yield


@contextmanager
def private_host_rng(seed: int | None = None) -> Iterator[None]:
    """The same for the global generators of Python and NumPy."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_rng(devices: Iterable[torch.device], seed: int) -> None:
    """Seed the CPU and ``devices``. ``torch.manual_seed`` would reach every other device too."""
    torch.default_generator.manual_seed(seed)
    for device in _accelerators(devices):
        with suppress(RuntimeError):  # A device may draw from the CPU's generator.
            seeded = torch.Generator(device).manual_seed(seed)
            torch.get_device_module(device).set_rng_state(seeded.get_state(), device)


def _accelerators(devices: Iterable[torch.device]) -> set[torch.device]:
    return {device for device in devices if device.type not in ("cpu", "meta")}


def _in_use() -> set[torch.device]:
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return set()
    module = torch.get_device_module(accelerator)
    count = module.device_count() if getattr(module, "is_initialized", module.is_available)() else 0
    return {torch.device(accelerator.type, index) for index in range(count)}


@dataclass(frozen=True)
class Streams:
    """Named random streams that all follow from one seed.

    ``with streams("steps", 40):`` seeds the global generators, and restores them afterwards.

    The numbers depend on a seed and a position, and on nothing that ran before. So a saved fit
    needs no generator state, and neither callbacks nor diagnostics can change its path.
    """

    seed: int
    devices: tuple[torch.device, ...] = ()

    def number(self, *position: object) -> int:
        """A seed of 32 bits."""
        digest = hashlib.blake2b(repr((self.seed, *position)).encode(), digest_size=4).digest()
        return int.from_bytes(digest)

    @contextmanager
    def __call__(self, *position: object, torch_only: bool = False) -> Iterator[None]:
        seed = self.number(*position)
        host = nullcontext() if torch_only else private_host_rng(seed)
        with private_rng(*self.devices, seed=seed), host:
            yield
