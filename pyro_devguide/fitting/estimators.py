"""The ELBO that ``fit`` uses unless it is given one."""

from __future__ import annotations

from typing import Any

from pyro.infer.traceenum_elbo import _compute_dice_elbo
from torch import Tensor

from pyro_devguide.elbo import SurrogateELBO, TraceEnum_ELBO
from pyro_devguide.fitting.survey import Program, Survey


def default_elbo(survey: Survey, particles: int = 1) -> Any:
    if survey.names("enumerated"):
        return _Enumerating(num_particles=particles, max_plate_nesting=survey.plate_nesting)
    return SurrogateELBO(num_particles=particles)


class _Enumerating(TraceEnum_ELBO):
    """Pyro's refuses to return a loss that needs no gradient, as an importance weight does."""

    def differentiable_loss(
        self, model: Program, guide: Program, *args: Any, **kwargs: Any
    ) -> Tensor:
        traces = self._get_traces(model, guide, args, kwargs)
        return -sum(_compute_dice_elbo(*pair) for pair in traces) / self.num_particles
