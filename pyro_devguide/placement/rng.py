"""Draw random numbers on several devices without disturbing the user's streams."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch


@contextmanager
def private_rng(*devices: torch.device, seed: int | None = None) -> Iterator[None]:
    """Draw on the CPU and on ``devices`` without advancing their global generators."""
    states = {d: torch.get_device_module(d).get_rng_state(d) for d in _accelerators(devices)}
    host_state = torch.get_rng_state()
    try:
        if seed is not None:
            seed_rng(devices, seed)
        yield
    finally:
        for device, state in states.items():
            torch.get_device_module(device).set_rng_state(state, device)
        torch.set_rng_state(host_state)


def seed_rng(devices: Iterable[torch.device], seed: int) -> None:
    """Seed the CPU and ``devices``. ``torch.manual_seed`` would reach every other device too."""
    torch.default_generator.manual_seed(seed)
    for device in _accelerators(devices):
        with suppress(RuntimeError):  # A device may draw from the CPU's generator.
            seeded = torch.Generator(device).manual_seed(seed)
            torch.get_device_module(device).set_rng_state(seeded.get_state(), device)


def _accelerators(devices: Iterable[torch.device]) -> set[torch.device]:
    return {device for device in devices if device.type not in ("cpu", "meta")}
