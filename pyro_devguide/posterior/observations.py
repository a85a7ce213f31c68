"""A model's observations. Each is a row, with all the terms of the likelihood that belong to it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide.data.sources import Data
from pyro_devguide.errors import listed
from pyro_devguide.model.handlers import full_plates
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.model.probes import Starting, init_shifted
from pyro_devguide.model.terms import Entries
from pyro_devguide.placement import placed
from pyro_devguide.rng import private_rng


class Observed(NamedTuple):
    """What one site of the likelihood was given."""

    rows: torch.Size
    """The start of the shape of its `Entries`."""
    counted: Tensor
    """Over its entries, those that are neither masked nor imputed."""
    is_imputed: bool
    shown: Tensor | None
    """Its values, with NaN where they do not count. A factor or a residual has none."""

    @property
    def seen(self) -> Tensor:
        """For each row, in a vector on the CPU, whether any of it counts."""
        return _by_row(self.counted, self.rows).any(1).cpu()


class Observations:
    """The rows of some ``sites`` of a model, or of its whole likelihood.

    Attributes:
        sites: What each was given.
        groups: The sites that share their rows, under the name of the first observed one.
        rows: For each group, the flat positions of the rows that count.
        unscored: The factors that belong to no rows, unless ``sites`` were chosen.
    """

    def __init__(self, data: Data, sites: Sequence[str] | None = None) -> None:
        self.structure = structure = data.structure
        wanted = set(structure.likelihood if sites is None else sites)
        names = [name for name in structure.names("observed", "factor") if name in wanted]
        self.sites = _observe(data, names)
        self.unscored = [n for n in structure.names("factor") if sites is None and n not in wanted]
        by_rows: dict[Hashable, list[str]] = {}
        for name in names:
            rows = structure.rows_of(name)
            by_rows.setdefault(rows if any(rows) else name, []).append(name)
        groups = (sorted(group, key=self.is_factor) for group in by_rows.values())
        self.groups = {group[0]: group for group in groups}
        self.rows = {
            name: torch.stack([self.sites[each].seen for each in group]).any(0).nonzero()[:, 0]
            for name, group in self.groups.items()
        }

    def __len__(self) -> int:
        return sum(map(len, self.rows.values()))

    def is_factor(self, name: str) -> bool:
        return self.structure.sites[name].kind == "factor"

    def gathered(self, by_group: dict[str, Tensor]) -> Tensor:
        """From tensors of shape ``(count, *rows)``, a table with a column for each observation."""
        flat = {name: by_group[name].reshape(len(by_group[name]), -1).cpu() for name in self.rows}
        parts = [
            flat[name] if len(rows) == flat[name].shape[1] else flat[name][:, rows]
            for name, rows in self.rows.items()
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def scattered(self, chosen: Tensor) -> dict[str, Tensor]:
        """From a flag for each observation, a mask over the rows of each site."""
        masks = {}
        parts = chosen.split([len(rows) for rows in self.rows.values()])
        for (key, rows), part in zip(self.rows.items(), parts, strict=True):
            for name in self.groups[key]:
                site = self.sites[name]
                mask = part.new_zeros(site.rows.numel()).index_put((rows,), part)
                masks[name] = mask.view(site.rows).to(site.counted.device)
        return masks

    def values(self) -> tuple[Tensor, Tensor]:
        """All the observed values, row after row, and how many of them each observation has."""
        values, counts = [], []
        for key, rows in self.rows.items():
            sites = (self.sites[name] for name in self.groups[key])
            columns = [
                _by_row(s.shown, s.rows).cpu().double() for s in sites if s.shown is not None
            ]
            table = (
                torch.cat(columns, 1)[rows] if columns else rows.new_zeros(len(rows), 0).double()
            )
            values.append(table[~table.isnan()])
            counts.append((~table.isnan()).sum(1))
        return torch.cat(values), torch.cat(counts)

    def spelled(self, site: str, position: int) -> str:
        """An observation, as Python would index it."""
        index = np.unravel_index(position, rows) if (rows := self.sites[site].rows) else ()
        return f"{site}[{', '.join(map(str, index))}]" if index else site

    def caveats(self) -> list[str]:
        """What a user may take to be scored row by row, and is not."""
        found, sites = [], self.structure.sites
        if self.unscored:
            found.append(
                f"The likelihood leaves out {listed(self.unscored)}: such a factor belongs to no "
                "rows of data. If it holds observations, give it a term for each, in a plate. If "
                "it is part of the prior, name the sites to predict with sites=."
            )
        if len(self) == 1 and sites[name := next(n for n in self.rows if len(self.rows[n]))].ties:
            found.append(
                f"Site {name!r} is one event whose entries depend on each other, so it counts as "
                "one observation. To leave out single rows, observe them in a plate or a loop."
            )
        return found


def _by_row(values: Tensor, rows: torch.Size) -> Tensor:
    return values.reshape(rows.numel(), values.numel() // max(rows.numel(), 1))


def _observe(data: Data, names: Sequence[str]) -> dict[str, Observed]:
    """An entry that moves with the latent sites is imputed. If all do, they are residuals."""
    structure, first = data.structure, _entries(data, names, 0)
    latent = {structure.sites[name].family for name in structure.names(*LATENT)}
    doubtful = [name for name in names if structure.sites[name].given & latent]
    moved = {
        name: ~each.value.isclose(first[name].value, 0.0, 0.0, equal_nan=True)
        for name, each in (_entries(data, doubtful, -1) if doubtful else {}).items()
    }
    steady = {structure.sites[n].family for n in names if n not in moved or not moved[n].all()}
    found = {}
    for name, entries in first.items():
        node, value = structure.sites[name], entries.value
        counted = torch.as_tensor(entries.mask, device=value.device).expand(entries.shape)
        is_imputed = name in moved and node.family in steady
        if is_imputed:
            counted = counted & ~_by_row(moved[name].expand(node.shape), entries.shape).any(1).view(
                entries.shape
            )
        shown = None
        if node.kind == "observed" and node.family in steady:
            kept = counted.reshape(entries.shape + (1,) * node.ties)
            shown = (value if kept.all() else torch.where(kept, value, torch.nan)).expand(
                node.shape
            )
        rows = entries.shape[: structure.row_dims(node)]
        found[name] = Observed(rows, counted, is_imputed, shown)
    return found


@torch.no_grad()
def _entries(data: Data, names: Sequence[str], point: int) -> dict[str, Entries]:
    """At one of two points, 0 and -1, which differ in every latent site."""
    start = Starting(init_shifted(data.survey.init, lambda x: x - 0.1 * point, point))
    with poutine.block(), full_plates(), pyro.validation_enabled(False), private_rng(seed=0):
        model = poutine.trace(placed(start(data.user_model)))
        nodes: Any = model.get_trace(*data.call[0], **data.call[1]).nodes
    return {name: Entries.of(nodes[name]) for name in names}
