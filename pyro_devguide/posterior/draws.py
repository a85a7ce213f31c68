"""Many draws from a guide and its model, over all the rows of the data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import infer_discrete
from torch import Tensor

from pyro_devguide._pyro import peel
from pyro_devguide.calls import Call, Program
from pyro_devguide.data.sources import Data
from pyro_devguide.guides import AutoGuide
from pyro_devguide.model.handlers import Collect, Hold, Values
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.model.vectorized import chunks, voided
from pyro_devguide.placement import placed_pair
from pyro_devguide.posterior.enumeration import default_elbo
from pyro_devguide.posterior.replicating import Replicating, Replication
from pyro_devguide.posterior.sweep import Sweep
from pyro_devguide.posterior.watched import shared_sites, watched


class Sampler:
    """Runs a guide and model once in Python and many times as a batch.

    Args:
        elements: about how many numbers one run of the model holds.
    """

    def __init__(self, data: Data, guide: Program, elements: int) -> None:
        self.data, self.guide, self.elements = data, guide, elements
        self._sweeps: dict[Any, Sweep] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sweeps": {}}

    def draws(self, count: int, names: Sequence[str]) -> Values:
        """Posterior draws of latent and deterministic sites."""
        if not names:
            return {}
        sites = self.data.survey.sites
        from_guide = all(sites[name].kind in ("continuous", "discrete") for name in names)
        sweep = self._sweep(self._run_guide if from_guide else self._run_both, *names)
        elements = self.data.survey.size(*LATENT)
        return sweep.gather(count, names, elements + 1 if from_guide else self.elements)

    def replicates(
        self, count: int, names: Sequence[str], given: Values, keep: Collection[str] = ()
    ) -> Values:
        """Fresh draws of observed sites, each passed on unless it is to be kept.

        There is one for each of the draws that are ``given``. Other latent sites follow the prior.
        """
        survey = self.data.survey
        latent = {name: given[name] for name in survey.names(*LATENT) if name in given}
        key = "replicates", tuple(names), tuple(latent), tuple(keep)
        if key not in self._sweeps:
            model, observed = self.data.model, set(survey.names("observed"))
            how = Replication(observed, keep)
            run = functools.partial(predicted, model, self.guide, names, how)
            self._sweeps[key] = Sweep(self.data, self.guide, run)
        return self._sweeps[key].gather(count, names, self.elements, latent)

    @torch.no_grad()
    def few_draws(self, count: int) -> Values:
        """Draws of the latent sites that all rows share, too few to be worth a recording."""
        guide = placed_pair(self.data.model, self.guide)[1]
        with poutine.block(), pyro.validation_enabled(False):
            runs = [self._latent(guide, self.data.call) for _ in range(count)]
        names = [name for name in shared_sites(self.data) if all(name in run for run in runs)]
        return {name: torch.stack([run[name] for run in runs]) for name in names}

    def runs_model(self, names: Sequence[str]) -> bool:
        """Whether `draws` of these sites can depend on anything but the guide's parameters."""
        guide, sites = peel(self.guide)[1], self.data.survey.sites
        is_closed = isinstance(guide, AutoGuide) and not guide._needs_model()
        return not is_closed or any(sites[name].kind != "continuous" for name in names)

    def forget_recordings(self) -> None:
        self._sweeps = {}

    @torch.no_grad()
    def weigh(self, count: int) -> tuple[Tensor, Tensor]:
        """Log importance weights against all the data, and the watched values of the same draws."""
        sweep, log_weights, values = self._sweep(self._run_weight), [], []
        for size in chunks(count, self.elements):
            total: Any = 0.0
            for part, found, valid in sweep(size):
                total = total + part.weight * voided(found["log_weight"], valid).cpu().double()
            log_weights.append(total)
            values.append(found["values"].cpu().double())
        return torch.cat(log_weights), torch.cat(values)

    @torch.no_grad()
    def weighs_in_batches(self) -> bool:
        """Whether ``weigh`` runs from a recording, rather than a Python pass for each draw."""
        sweep = self._sweep(self._run_weight)
        next(sweep(1))
        return sweep.recorded

    @torch.no_grad()
    def watched(self, count: int) -> Tensor:
        """Draws of the watched values alone; fewer if each takes a Python pass."""
        sweep = self._sweep(self._run_watched)
        next(sweep(1))
        return next(sweep(count if sweep.recorded else count // 8))[1]["values"]

    def _sweep(self, run: Callable[..., Values], *names: str) -> Sweep:
        key = (run.__name__, names)
        if key not in self._sweeps:
            self._sweeps[key] = Sweep(self.data, self.guide, functools.partial(run, names))
        return self._sweeps[key]

    def _latent(self, guide: Program, call: Call) -> Values:
        with Collect() as found, poutine.mask(mask=False):
            guide(*call[0], **call[1])
        return found.values

    def _run_guide(self, names: Collection[str], call: Call, rows: Values) -> Values:
        values = self._latent(placed_pair(self.data.model, self.guide)[1], call)
        return {name: values[name] for name in names}

    def _run_both(self, names: Collection[str], call: Call, rows: Values) -> Values:
        model, guide = placed_pair(self.data.model, self.guide)
        model = Hold({**self._latent(guide, call), **rows})(model)
        if self.data.survey.names("enumerated"):
            first_dim = -1 - self.data.survey.plate_nesting
            model = infer_discrete(model, first_dim, strict_enumeration_warning=False)
        with Collect(observed=True) as found:
            model(*call[0], **call[1])
        return {name: found.values[name] for name in names}

    def _run_weight(self, names: object, call: Call, rows: Values) -> Values:
        elbo = default_elbo(self.data.survey)
        with Collect() as found:
            loss = elbo.differentiable_loss(self.data.model, self.guide, *call[0], **call[1])
        return {"log_weight": -torch.as_tensor(loss), "values": watched(self.data, found.values)}

    def _run_watched(self, names: object, call: Call, rows: Values) -> Values:
        guide = placed_pair(self.data.model, self.guide)[1]
        return {"values": watched(self.data, self._latent(guide, call))}


def predicted(
    model: Program,
    guide: Program,
    names: Sequence[str],
    how: Replication,
    call: Call,
    rows: Values,
) -> Values:
    """One run for a `Sweep`, under `Replicating`. The guide only says where the model runs."""
    with Replicating(set(names), how) as found:
        placed_pair(model, guide)[0](*call[0], **call[1])
    return {name: found.values[name] for name in names}
