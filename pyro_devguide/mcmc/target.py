"""What chains need of a `LogDensity`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import LogNormal

from pyro_devguide.model.handlers import Values
from pyro_devguide.model.overflow import overflows
from pyro_devguide.model.supports import is_half_line
from pyro_devguide.posterior.density import LogDensity
from pyro_devguide.posterior.vectorized import Vectorized, chunks
from pyro_devguide.thresholds import THRESHOLDS

if TYPE_CHECKING:
    from pyro_devguide.capture.function import CapturedFunction
    from pyro_devguide.capture.transforms import Repeat, Update


class Target:
    """A density on all the data at once, and the map from its points to the model's sites."""

    def __init__(self, density: LogDensity) -> None:
        self.density, self.unpacker, self.survey = density, density._unpacker, density._data.survey
        self.names = self.survey.names("continuous")
        self._sites = Vectorized(self._sites_at, independent=True)

    def obstacle(self) -> str | None:
        """Why chains cannot run on this density."""
        if (function := self._function()) is None:
            cause = self.density._runs.obstacle
            return f"the model cannot be captured, because {cause}. Use tensor operations there"
        if function.inputs.noise_size:
            return "the model draws random numbers outside its sites. Switch that noise off"
        if function.eps > torch.finfo(torch.float32).eps:
            return "half precision is too coarse for chains. Use float32"
        return None

    def iteration(self, update: Update, state: Sequence[Tensor]) -> Repeat:
        """Capture a sampler's step with the density in it. The state begins with the points."""
        from pyro_devguide.capture.transforms import Repeat

        if (slopes := self.density._slopes()) is None:
            raise ValueError(f"Chains cannot run here: {self.obstacle()}.")
        slopes(state[0], (), math.inf)
        return Repeat(slopes, update, state)

    @torch.no_grad()
    def sites(self, points: Tensor) -> Values:
        """Each site's values at the rows of ``points``."""
        parts = points.split(chunks(len(points), 8 * self.density.size))
        found = [self._sites(len(part), [part])[0] for part in parts]
        return dict(zip(self.names, map(torch.cat, zip(*found, strict=True)), strict=True))

    @torch.no_grad()
    def overflows(self, point: Tensor) -> bool:
        """Whether a point has no density because of overflow, and not because of a constraint."""
        with poutine.block(), warnings.catch_warnings(action="ignore"):
            return overflows(partial(self.density._run, point))

    def sd_limits(self) -> Tensor:
        """For each value, the largest Monte Carlo error of its sd, as a share of it."""
        sites, layout = self.survey.sites, self.unpacker._layout

        def limit(name: str) -> float:
            if not is_half_line(layout.sites[name].support):
                return THRESHOLDS.sd_error
            is_log_normal = issubclass(sites[name].family, LogNormal)
            return THRESHOLDS.log_normal_sd_error if is_log_normal else torch.inf

        sizes = torch.tensor([sites[name].shape.numel() for name in self.names], device="cpu")
        return torch.tensor([*map(limit, self.names)], device="cpu").repeat_interleave(sizes)

    def state_dict(self) -> dict[str, Any]:
        """The coordinates, which need not be the guide's."""
        coordinates = getattr(self.unpacker, "coordinates", None)
        return {**coordinates.state_dict(), "coupled": coordinates.coupled} if coordinates else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("coupled") is not None:
            self.density._couple(state["coupled"], state["coupling"].to(self.density.device))
        if state:
            buffers = {name: each for name, each in state.items() if name != "coupled"}
            self.unpacker.coordinates.load_state_dict(buffers)

    def _function(self) -> CapturedFunction | None:
        return self.density._runs.prepare([self.unpacker.start()])

    def _sites_at(self, point: Tensor) -> list[Tensor]:
        values = self.unpacker.values_at(point, self.density._data.call)
        return [values[name] for name in self.names]
