"""Marginal quantiles: in closed form where there is one, else from repeatable draws."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample

from pyro_devguide.model.handlers import Values, full_plates
from pyro_devguide.model.vectorized import Vectorized, chunks
from pyro_devguide.placement.ambient import Ambient
from pyro_devguide.placement.choice import FAULTS
from pyro_devguide.placement.place import Place
from pyro_devguide.rng import private_rng

Levels = Sequence[float] | torch.Tensor
_DRAWS, _LOOPED_DRAWS, _FEWEST_DRAWS = 20_000, 2_000, 200
_ELEMENTS_KEPT = 2**26


def latent_sites(trace: Any) -> dict[str, Any]:
    """The sites of a guide's trace that the model has too."""
    return {
        name: site
        for name, site in trace.iter_stochastic_nodes()
        if not site_is_subsample(site) and not site["infer"].get("is_auxiliary")
    }


def parse_levels(quantiles: Levels) -> list[float]:
    levels = torch.as_tensor(quantiles, dtype=torch.float64, device="cpu").reshape(-1).tolist()
    if not levels or not all(0 <= level <= 1 for level in levels):
        raise ValueError(f"quantiles must be numbers between 0 and 1, but got {quantiles!r}")
    return levels


def normal_quantiles(
    levels: list[float],
    loc: torch.Tensor,
    scale: torch.Tensor,
    monotone: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """The quantiles of ``monotone(Normal(loc, scale))``, whether it rises or falls."""
    scores = torch.special.ndtri(torch.tensor(levels, dtype=torch.float64, device="cpu"))
    scores = Place.of(loc).move(scores).reshape(-1, *(1,) * loc.dim())
    offset = torch.where(scale > 0, scores * scale, 0.0)
    one, other = monotone(loc + offset), monotone(loc - offset)
    return torch.where(scores < 0, torch.minimum(one, other), torch.maximum(one, other))


def empirical_quantiles(levels: list[float], draws: torch.Tensor) -> torch.Tensor:
    """Order statistics, which unlike ``torch.quantile`` take any size and dtype."""
    ordered = draws.sort(0).values
    return torch.stack([ordered[round(level * (len(draws) - 1))] for level in levels])


@contextmanager
def summarising(ambient: Ambient, places: Iterable[Place]) -> Iterator[None]:
    """Draw all rows, unseen by handlers, from a fixed seed and without touching the user's."""
    with (
        torch.no_grad(),
        poutine.block(),
        poutine.mask(mask=False),
        pyro.validation_enabled(False),
        full_plates(),
        ambient.defaults(),
        private_rng(ambient.place.device, *{place.device for place in places}, seed=0),
    ):
        yield


def draw_many(draw: Callable[[], Values], width: int, free_dim: int | None = None) -> Values:
    """Stack many results of ``draw``, which handles about ``width`` numbers each time.

    If ``draw`` broadcasts over an outer plate, ``free_dim`` is a dimension for it. Otherwise it
    runs a model that need not broadcast, so it is recorded, or failing that run fewer times.
    """
    example = draw()
    kept = max(1, sum(value.numel() for value in example.values()))
    count = max(_FEWEST_DRAWS, min(_DRAWS, _ELEMENTS_KEPT // kept))

    def one() -> list[torch.Tensor]:
        with poutine.mask(mask=False):
            values = draw()
        return [values[name] for name in example]

    def broadcast(size: int) -> Sequence[torch.Tensor]:
        with pyro.plate("_summary_draws", size, dim=free_dim):
            values = draw()
        return [values[name].reshape(size, *like.shape) for name, like in example.items()]

    runs, batches = Vectorized(one, independent=True), []
    with suppress(*FAULTS):
        if free_dim is not None:
            batches = [broadcast(size) for size in chunks(count, 2 * max(width, kept))]
        elif (function := runs.prepare(())) is not None:
            found = [runs(size) for size in chunks(count, max(function.graph.elements, kept))]
            if all(valid.all() for _, valid in found):
                batches = [values for values, _ in found]
    if not batches:
        runs.give_up("no one recording holds for all the draws")
        batches = [runs(min(count, _LOOPED_DRAWS))[0]]
    draw()  # Leaves caches holding ordinary tensors.
    return dict(zip(example, map(torch.cat, zip(*batches, strict=True)), strict=True))
