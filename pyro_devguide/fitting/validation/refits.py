"""Fits a model again without some of its observations, and predicts those."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide, AutoMessenger
from pyro.poutine.guide import GuideMessenger
from torch import Tensor

from pyro_devguide._pyro import peel
from pyro_devguide.fitting.loop.parameters import fresh
from pyro_devguide.fitting.ownership import Snapshot
from pyro_devguide.fitting.procedure import Procedure
from pyro_devguide.fitting.validation.importance import mean_density
from pyro_devguide.posterior.leaving_out import Without
from pyro_devguide.posterior.likelihood import Likelihood
from pyro_devguide.posterior.observations import Observations


@dataclasses.dataclass(frozen=True)
class Refitter:
    """A fit's procedure, and its parameters as they were before it had seen any data."""

    procedure: Procedure
    untrained: Snapshot

    @property
    def obstacle(self) -> str | None:
        guide = peel(self.procedure.guide)[1]
        if isinstance(guide, GuideMessenger) and not isinstance(guide, AutoMessenger):
            return "this guide holds the model with all its rows. Pass its class to fit"
        return None

    def predict(
        self, observed: Observations, chosen: Tensor, draws: int
    ) -> tuple[Tensor, tuple[str, ...]]:
        """The log predictive density of each ``chosen`` observation, and the refit's problems."""
        unseen = observed.scattered(chosen)
        hidden = {}
        for name, rows in unseen.items():
            counted = observed.sites[name].counted
            hidden[name] = counted & rows.view(rows.shape + (1,) * (counted.dim() - rows.dim()))
        without = Without(hidden)
        with self.untrained.values(to_train=True):
            procedure = dataclasses.replace(
                self.procedure,
                model=without(self.procedure.model),
                guide=self._guide(without),
                optimizer=_unused(self.procedure.optimizer),
            )
            with torch.enable_grad():
                run, posterior, _ = procedure.carry_out()
            if run.stopped:
                raise KeyboardInterrupt
            batches = Likelihood(posterior.sampler, observed, unseen).weighted(draws)
            densities = mean_density((table[:, chosen], weights) for table, weights in batches)
        return densities, posterior.problems

    def _guide(self, without: Without) -> Any:
        """An autoguide is copied. Any other is trained in place, and then put back."""
        guide, model = self.procedure.guide, peel(self.procedure.model)[1]
        if not isinstance(guide, AutoGuide | AutoMessenger):
            return guide
        scores_model = isinstance(guide, AutoMessenger)
        return fresh(copy.deepcopy(guide, {id(model): without(model)} if scores_model else {}))


def _unused(optimizer: Any) -> Any:
    """A copy of a Pyro optimiser with no state."""
    if optimizer is not None:
        optimizer = copy.copy(optimizer)
        optimizer.optim_objs, optimizer.grad_clip = {}, {}
    return optimizer
