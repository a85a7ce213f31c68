"""Draws from a multinomial with shapes that do not depend on its total, which may then vary.

torch draws one category for each trial. Here the trials are split between the two halves of the
categories by a binomial, and so on down.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Multinomial

from pyro_devguide.capture.record.noise import MOST_CLOCKS
from pyro_devguide.capture.record.numbers import FollowedNumber


@contextmanager
def by_halves() -> Iterator[None]:
    """Within this block ``Multinomial`` samples so, unless its trials are few and fixed."""
    plain = Multinomial.sample

    def sample(self: Any, sample_shape: Sequence[int] = ()) -> Tensor:
        total = self.total_count
        if type(total) is not FollowedNumber and total * self.event_shape[0] <= MOST_CLOCKS:
            return plain(self, sample_shape)
        with torch.no_grad():
            shape = *sample_shape, *self.batch_shape, *self.event_shape
            return _split(total, self.probs.expand(shape))

    Multinomial.sample = sample  # type: ignore[method-assign]
    try:
        yield
    finally:
        Multinomial.sample = plain  # type: ignore[method-assign]


def _split(total: Any, probs: Tensor) -> Tensor:
    size, wide = probs.size(-1), torch.promote_types(probs.dtype, torch.float32)
    masses = [torch.nn.functional.pad(probs.to(wide), (0, (1 << (size - 1).bit_length()) - size))]
    while masses[-1].size(-1) > 1:
        masses.append(masses[-1].unflatten(-1, (-1, 2)).sum(-1))
    whole = masses.pop()
    counts = torch.zeros_like(whole) + total
    for halves in reversed(masses):
        left = torch.binomial(counts, torch.where(whole > 0, halves[..., ::2] / whole, 0))
        counts, whole = torch.stack([left, counts - left], -1).flatten(-2), halves
    return counts[..., :size].to(probs.dtype).contiguous()
