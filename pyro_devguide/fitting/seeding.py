"""Random numbers that depend on a seed and a position, and on nothing that ran before.

Each block of steps is seeded by its step number. A saved fit therefore needs no generator state,
and neither callbacks nor diagnostics can change the path.
"""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from pyro_devguide.placement.rng import private_host_rng, private_rng


@dataclass(frozen=True)
class Streams:
    """``with streams("steps", 40):`` seeds the global generators, and restores them afterwards."""

    seed: int
    devices: tuple[torch.device, ...] = ()

    @contextmanager
    def __call__(self, *position: object, torch_only: bool = False) -> Iterator[None]:
        digest = hashlib.blake2b(repr((self.seed, *position)).encode(), digest_size=4).digest()
        seed = int.from_bytes(digest)
        host = nullcontext() if torch_only else private_host_rng(seed)
        with private_rng(*self.devices, seed=seed), host:
            yield


def host_generators() -> object:
    """A value that changes whenever Python's or NumPy's global generator is used."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position
