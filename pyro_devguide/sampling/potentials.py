"""Makes a model of a potential function, so that it is captured and sampled like any other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import pyro
from pyro import poutine
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor


class Potential:
    """A ``potential_fn`` as a model.

    Its sites are the unconstrained values, which are shaped and placed like ``start``.
    """

    def __init__(
        self, function: Callable[[dict[str, Tensor]], Tensor], start: Mapping[str, Tensor]
    ):
        self.function, self.start = function, {name: x.detach() for name, x in start.items()}

    def __call__(self) -> None:
        values = {name: pyro.sample(name, _Flat(start)) for name, start in self.start.items()}
        with poutine.block():
            potential = self.function(values)
        pyro.factor("potential_fn", -potential.sum())


class _Flat(TorchDistribution):
    """An improper uniform law, whose every draw is ``start``."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    def __init__(self, start: Tensor) -> None:
        self.start = start
        super().__init__(event_shape=start.shape, validate_args=False)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return constraints.independent(constraints.real, self.event_dim)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.start.expand(self.shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return value.new_zeros(value.shape[: value.dim() - self.event_dim])
