"""Two streams of random numbers: one that all ranks share, and one that is this rank's own.

With a single stream, equal seeds would give every shard the same local noise, and a shard with one
row more would put all the global draws after it out of step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from pyro_devguide.capture.record import streams
from pyro_devguide.parallel.team import Team
from pyro_devguide.rng import generator_states, private_rng, seed_rng

SHARED, OWN = 0, 1


class RankGenerators:
    """Swaps the states of torch's generators. Outside `stepping` it leaves them alone."""

    def __init__(self, team: Team) -> None:
        self.devices: list[torch.device] = []  # The accelerators that draw.
        self._team = team
        self._streams = [partial(self.using, SHARED), partial(self.using, OWN)]
        self._seed: int | None = None
        self._resume: dict[int, Callable[[], None]] = {}
        self._active: int | None = None

    def reseed(self) -> None:
        """Take a seed from torch's generator, which must be in one state on all ranks."""
        self._seed = _random_seed()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """A step's streams depend on nothing that earlier steps drew."""
        if self._seed is None:
            self._seed = self._team.first(_random_seed)
        self._seed += self._team.size + 1
        with private_rng(*self.devices):
            self.rewind(SHARED)
            try:
                yield
            finally:
                self._active = None
                streams.current.set(None)

    def rewind(self, stream: int) -> None:
        """Put both streams back to the start of the step, and go to one of them."""
        self._resume.clear()
        self._enter(stream)

    @contextmanager
    def using(self, stream: int) -> Iterator[None]:
        before = self._active
        self.switch(stream)
        try:
            yield
        finally:
            if before is not None:
                self.switch(before)

    def switch(self, stream: int) -> None:
        if self._active is not None and self._active != stream:
            self._resume[self._active] = generator_states(self.devices)
            self._enter(stream)

    def _enter(self, stream: int) -> None:
        if stream in self._resume:
            self._resume[stream]()
        else:
            seed_rng(self.devices, self._seed + stream * (1 + self._team.rank))  # type: ignore[operator]
        self._active = stream
        streams.current.set(self._streams[stream])


def _random_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))
