"""Draws new units given the values that a call passes for them, once for each posterior draw.

Enumerated sites are drawn exactly. Others are resampled from draws of their prior, and the
continuous ones then take short chains.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.errors import listed
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.structure import Numbered
from pyro_devguide.model.vectorized import chunks, voided
from pyro_devguide.prediction.blocks import Blocks, Grid, find_blocks
from pyro_devguide.prediction.short_chains import LARGEST_BLOCK, ShortChains
from pyro_devguide.prediction.unknowns import Unknowns
from pyro_devguide.progress import bar

_PROBES = 32  # Points. At any one, a switch that is off may hide what a term depends on.
_CANDIDATES = 48
_CANDIDATES_ALONE = 1024  # For discrete sites that nothing moves afterwards.
_LEAST_EFFECTIVE = 10


class Conditioning:
    """Draws the ``unknowns``. ``is_in_doubt`` tells if some draws fell short of their posterior.

    Args:
        elements: About how many numbers one run of the model holds.
    """

    def __init__(self, unknowns: Unknowns, elements: int) -> None:
        self.unknowns, self.elements, self.is_in_doubt = unknowns, elements, False
        self.kinds = {unknowns.data.survey.sites[name].kind for name in unknowns.names}
        self._blocks: Blocks | None = None

    def draw(self, count: int, held: Values) -> Values:
        """``held`` has the draws of the kept sites. Gives nothing if the prior is the answer."""
        unknowns, kept = self.unknowns, [held[name] for name in self.unknowns.kept]
        if self.kinds != {"enumerated"}:
            self._blocks = self._blocks or self._find_blocks(count, kept)
            if not self._blocks.number:
                return {}
        parts, start = [], 0
        for size in bar(
            None, "condition", " batches", iterable=chunks(count, self.elements), delay=2
        ):
            some = [each[start : start + size] for each in kept]
            parts.append(unknowns.at(size, [self._points(size, some), *some])[0][1:])
            start += size
        return dict(zip(unknowns.layout, map(torch.cat, zip(*parts, strict=True)), strict=True))

    def _points(self, count: int, kept: Sequence[Tensor]) -> Tensor:
        unknowns, blocks = self.unknowns, self._blocks

        def with_enumerated(points: Tensor) -> Tensor:
            (points,), valid = unknowns.enumerating(count, [points, *kept])
            self.is_in_doubt |= blocks is None and not valid.all()
            return points

        def terms(points: Tensor) -> Tensor:
            outputs, valid = unknowns.at(len(points), [points, *(k[: len(points)] for k in kept)])
            return voided(outputs[0], valid)

        if blocks is None:
            return with_enumerated(unknowns.from_prior(count, kept)[0][0])
        points = self._resampled(count, kept, blocks)
        between = with_enumerated if "enumerated" in self.kinds else None
        if not (self._is_continuous & (blocks.of_entries < blocks.number)).any():
            return between(points) if between else points
        chains = ShortChains(terms, blocks, self._is_continuous, points, self._spread)
        self.is_in_doubt |= not chains.run(between)
        return chains.points

    def _resampled(self, count: int, kept: Sequence[Tensor], blocks: Blocks) -> Tensor:
        """For each block, one of many draws from the prior, chosen by its likelihood."""
        is_last_word = "discrete" in self.kinds
        owners = blocks.of_terms.where(self._is_evidence.to(blocks.of_terms.device), blocks.number)
        chosen = self.unknowns.from_prior(count, kept)[0][0]
        best = total = squares = chosen.new_full((count, blocks.number + 1), -math.inf)
        for _ in range(_CANDIDATES_ALONE if is_last_word else _CANDIDATES):
            (points, terms), valid = self.unknowns.from_prior(count, kept)
            weights = blocks.totals(voided(terms, valid).to(best), owners)
            weights = weights.nan_to_num(-math.inf, -math.inf, -math.inf)
            weights[:, -1] = -math.inf
            keys = weights - torch.empty_like(weights).exponential_().log()
            chosen = points.where((keys > best)[:, blocks.of_entries], chosen)
            best = best.maximum(keys)
            total, squares = total.logaddexp(weights), squares.logaddexp(2 * weights)
        if is_last_word:
            effective = (2 * total - squares)[:, :-1].exp().nan_to_num(0.0).mean(0)
            self.is_in_doubt |= bool((effective < _LEAST_EFFECTIVE).any())
        return chosen

    def _find_blocks(self, count: int, kept: Sequence[Tensor]) -> Blocks:
        unknowns = self.unknowns
        kept = [each[torch.arange(_PROBES, device=each.device) % count] for each in kept]
        first, second = (unknowns.scattered(_PROBES, kept)[0][0] for _ in range(2))
        spread = (first - second).abs().nan_to_num(0.0, 0.0).median(0).values
        self._spread = spread.where(spread > 0, 1.0)

        def terms(points: Tensor) -> Tensor:
            batches = zip(
                *(each.split(chunks(_PROBES, self.elements)) for each in (points, *kept)),
                strict=True,
            )
            return torch.cat([unknowns.at(len(batch[0]), batch)[0][0] for batch in batches])

        def affected(entries: np.ndarray) -> np.ndarray:
            points, columns = first.clone(), torch.from_numpy(entries).to(first.device)
            points[:, columns] = second[:, columns]
            return (~terms(points).isclose(before, 0.0, 0.0, equal_nan=True)).any(0).cpu().numpy()

        before = terms(first)
        self.is_in_doubt |= bool((~before.isfinite().any(0).cpu() & self._is_evidence).any())
        blocks = find_blocks(
            affected, self._grids(), first.shape[1], self._is_evidence.numpy(), first.device
        )
        self._is_continuous = torch.cat(
            [
                torch.full(
                    [shape.numel()],
                    unknowns.data.survey.sites[name].kind == "continuous",
                    device="cpu",
                )
                for name, (shape, _) in unknowns.layout.items()
            ]
        ).to(first.device)
        sizes = blocks.of_entries[self._is_continuous].cpu().bincount()[: blocks.number]
        if len(sizes) and sizes.max() > LARGEST_BLOCK:
            raise ValueError(
                f"The values given for {listed(unknowns.evidence)} tie {int(sizes.max()):,} new "
                f"entries of {listed(unknowns.names)} together, and a prediction can condition up "
                f"to {LARGEST_BLOCK:,}. Fit the model to the new data, or pass None for the values."
            )
        return blocks

    def _grids(self) -> list[Grid]:
        """The entries that are not kept, by family of sites."""
        families: dict[tuple[str, int], list[Grid]] = {}
        start = 0
        for name, (shape, _) in self.unknowns.layout.items():
            is_new = np.ones(shape, dtype=bool)
            if (kept := self.unknowns.kept.get(name)) is not None:
                whole = kept.numpy()  # A simplex has fewer free values, and is kept whole or not.
                is_new &= ~(whole if kept.shape == shape else _of_events(whole, shape))
            family, turns = Numbered.of(name)
            entries = np.flatnonzero(is_new)
            within = np.unravel_index(entries, shape) if shape else ()
            positions = [*(np.full(len(entries), turn) for turn in turns), *within]
            grid = Grid(start + entries, np.array(positions, np.int64).reshape(-1, len(entries)))
            families.setdefault((family, len(shape)), []).append(grid)
            start += shape.numel()
        return [
            Grid(*(np.concatenate(c, -1) for c in zip(*f, strict=True))) for f in families.values()
        ]

    @cached_property
    def _is_evidence(self) -> Tensor:
        counts = self.unknowns.term_counts
        flags = [name in self.unknowns.evidence for name in counts]
        return torch.from_numpy(np.repeat(flags, list(counts.values())))


def _of_events(kept: np.ndarray, shape: torch.Size) -> np.ndarray:
    return kept.reshape(*shape[:-1], -1)[..., :1]
