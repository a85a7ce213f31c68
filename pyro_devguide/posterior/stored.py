"""Draws that come from finished chains, in place of a guide."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.model.handlers import Collect, Values
from pyro_devguide.placement import placed_pair
from pyro_devguide.posterior.draws import Sampler

if TYPE_CHECKING:
    import xarray as xr


class ChainSampler(Sampler):
    """Takes the place of ``sampler``, whose guide then only says where the model runs.

    Args:
        values: each continuous latent site's draws, of shape ``(chains, draws, *site shape)``.
        stats: what each draw's transition showed, of shape ``(chains, draws)``.
    """

    def __init__(self, sampler: Sampler, values: Values, stats: Mapping[str, Tensor]) -> None:
        super().__init__(sampler.data, sampler.guide, sampler.elements)
        self.chains, self.length = stats["diverging"].shape
        self.values = {name: each.flatten(0, 1) for name, each in values.items()}
        self.stats = {name: each.flatten() for name, each in stats.items()}

    def draws(self, count: int, names: Sequence[str]) -> Values:
        """In random order. No draw comes twice until all have come once."""
        total = self.chains * self.length
        passes = [torch.randperm(total, device="cpu") for _ in range(-(-count // total))]
        return self.at(torch.cat(passes)[:count], names)

    def few_draws(self, count: int) -> Values:
        return self.draws(count, list(self.values))

    def runs_model(self, names: Sequence[str]) -> bool:
        return any(name not in self.values for name in names)

    def rows(self, count: int | None) -> Tensor:
        """About ``count`` evenly spaced draws, chain after chain. At most, and by default, all."""
        each = self.length if count is None else min(-(-count // self.chains), self.length)
        within = torch.arange(each, device="cpu") * self.length // each
        return (self.length * torch.arange(self.chains, device="cpu")[:, None] + within).flatten()

    def at(self, rows: Tensor, names: Sequence[str]) -> Values:
        """Latent and deterministic sites, at some of the stored draws."""
        others = [name for name in names if name not in self.values]
        wanted = self.values if others else names
        found = {name: self.values[name][rows.to(self.values[name].device)] for name in wanted}
        if others:
            sweep = self._sweep(self._run_both, *others)
            found = found | sweep.gather(len(rows), others, self.elements, found)
        return {name: found[name] for name in names}

    def sample_stats(self, rows: Tensor) -> xr.Dataset:
        """The statistics of the draws that `rows` chose, as ArviZ has them."""
        import xarray as xr

        found = {name: each.cpu()[rows].view(self.chains, -1) for name, each in self.stats.items()}
        # No divergence goes missing: the draw before it stands for one that is left out.
        totals = self.stats["diverging"].cpu().cumsum(0)
        ends = totals[torch.cat([rows[1:], rows.new_zeros(1)]) - 1]
        found["diverging"] = (ends.diff(prepend=ends.new_zeros(1)) > 0).view(self.chains, -1)
        labels = {"chain": range(self.chains), "draw": range(len(rows) // self.chains)}
        return xr.Dataset({n: (list(labels), each.numpy()) for n, each in found.items()}, labels)

    def _latent(self, guide: Program, call: Call) -> Values:
        """The sweep holds the values already, but `infer_discrete` hides the model from it."""
        if not self.data.survey.names("enumerated"):
            return {}
        with Collect() as found, poutine.mask(mask=False):
            placed_pair(self.data.model, self.guide)[0](*call[0], **call[1])
        return {name: found.values[name] for name in self.values}
