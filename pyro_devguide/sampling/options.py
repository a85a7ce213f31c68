"""A kernel's options, checked, and what they mean for the chains."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.calls import Program
from pyro_devguide.mcmc.adaptation import Settings
from pyro_devguide.posterior.unpacker import Unpacker

SiteGroups = list[tuple[str, ...]]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Under Pyro's names. None leaves a choice to us."""

    step_size: float
    adapt_step_size: bool
    adapt_mass_matrix: bool
    full_mass: bool | SiteGroups | None
    target_accept_prob: float
    init_strategy: Program | None
    transforms: dict[str, Any] | None
    max_plate_nesting: int | None
    max_tree_depth: int | None = None
    trajectory_length: float | None = None
    step_limits: tuple[float, float] = (1e-10, 1e10)

    def __post_init__(self) -> None:
        check_number("step_size", self.step_size)
        check_number("target_accept_prob", self.target_accept_prob, below=1)
        if self.trajectory_length is not None:
            check_number("trajectory_length", self.trajectory_length)
        if self.init_strategy is not None and not callable(self.init_strategy):
            raise TypeError(
                f"init_strategy must be a function, as init_to_median is, not {self.init_strategy}."
            )
        blocks = self.full_mass
        is_listed = isinstance(blocks, list) and all(b and isinstance(b, tuple) for b in blocks)
        if not (blocks is None or isinstance(blocks, bool) or is_listed):
            raise ValueError(
                f"full_mass must be True, False or a list of tuples of site names, not {blocks!r}."
            )

    @property
    def fix_the_coordinates(self) -> bool:
        """Whether one of them speaks of lengths or directions, which must then be the model's."""
        is_adapted = self.adapt_step_size and self.adapt_mass_matrix
        return not is_adapted or self.full_mass is not None or self.trajectory_length is not None

    def dense_blocks(self, names: Sequence[str]) -> SiteGroups:
        if not isinstance(self.full_mass, list):
            return [tuple(sorted(names))] * bool(self.full_mass)
        listed = [name for block in self.full_mass for name in block]
        for name in listed:
            if name not in names or listed.count(name) > 1:
                fault = (
                    "more than once" if name in names else "but that is no continuous latent site"
                )
                raise ValueError(f"full_mass names {name!r}, {fault}.")
        return self.full_mass

    def settings(self, chains: int, unpacker: Unpacker) -> Settings:
        blocks = self.dense_blocks([*unpacker._layout.sites])
        depth = self.max_tree_depth
        return Settings(
            chains,
            self.adapt_step_size,
            self.adapt_mass_matrix,
            None if self.full_mass is None else [columns_of(unpacker, each) for each in blocks],
            most_steps=2 ** min(depth or (20 if self.trajectory_length else 10), 30) - 1,
            ends_at_a_turn=depth is not None,
            duration=self.trajectory_length,
            step_limits=self.step_limits,
        )


def columns_of(unpacker: Unpacker, names: Sequence[str]) -> Tensor:
    """Those of some sites in the vector, in the order of their names."""
    sizes = {name: site.initial.numel() for name, site in unpacker._layout.sites.items()}
    pieces = torch.arange(sum(sizes.values()), device="cpu").split([*sizes.values()])
    columns = dict(zip(sizes, pieces, strict=True))
    return torch.cat([columns[name] for name in names])


def check_number(name: str, value: Any, below: float = math.inf) -> None:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not (isinstance(value, Real) and 0 < float(value) < below):
        wanted = "a positive number" if below == math.inf else f"between 0 and {below}"
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
