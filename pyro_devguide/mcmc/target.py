"""What chains need of a `Joint`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import LogNormal

from pyro_devguide.model.handlers import Values
from pyro_devguide.model.overflow import overflows
from pyro_devguide.model.supports import is_half_line, is_unit_interval
from pyro_devguide.model.vectorized import Vectorized, chunks
from pyro_devguide.posterior.joint import Joint
from pyro_devguide.thresholds import THRESHOLDS

if TYPE_CHECKING:
    from pyro_devguide.capture.function import CapturedFunction
    from pyro_devguide.capture.transforms import Iteration, Map


class Target:
    """A density on all the data at once, and the map from its points to the model's sites."""

    def __init__(self, density: Joint) -> None:
        self.density, self.unpacker, self.survey = density, density.unpacker, density.data.survey
        self.names = self.survey.names("continuous")
        recordable = density.recordable
        self._sites = Vectorized(self._sites_at, independent=True, recordable=recordable)

    def obstacle(self) -> str | None:
        """Why a fit's chains cannot run on this density: they are too long to run in Python."""
        if (function := self._function()) is None:
            cause = self.density.runs.obstacle
            return f"the model cannot be captured, because {cause}. Use tensor operations there"
        if function.inputs.noise_size:
            return "the model draws random numbers outside its sites. Switch that noise off"
        if function.eps <= torch.finfo(torch.float32).eps:
            return None
        if function.uses_tf32:
            return (
                "products in TF32 are too coarse for chains. Set torch.backends.cuda.matmul."
                'fp32_precision and torch.backends.cudnn.conv.fp32_precision to "ieee"'
            )
        return "half precision is too coarse for chains. Use float32"

    def why_eager(self) -> str | None:
        """Why each gradient takes a run of the model in Python, if it does."""
        if (function := self._function()) is None:
            return self.density.runs.obstacle
        if function.inputs.noise_size:
            return "the model draws random numbers outside its sites"
        return None

    def compiled(self, point: Tensor) -> Map | str:
        """The value and gradient as code that C can call, or else why they are not that.

        The code is tried out at ``point``, which must have a density.
        """
        if (why := self.why_eager()) or (slopes := self.density.slopes()) is None:
            return why or "the data come in parts"
        slopes.compile(point)
        if (code := slopes.executable) is None:
            return slopes.function.obstacle or "its dtype has no native code"
        return f"{code.aten_calls[0]} has no native code" if code.aten_calls else slopes

    def iteration(self, update: Iteration, state: Sequence[Tensor]) -> Callable[[int], Tensor]:
        """Repeats a sampler's step so many times, and tells whether no operator refused a value.

        It is captured with the density in it, if that can be. The state begins with the points.
        """
        if not self.why_eager() and (slopes := self.density.slopes()) is not None:
            from pyro_devguide.capture.transforms import Repeat

            return Repeat(slopes, update, state).advance

        def advance(count: int) -> Tensor:
            for _ in range(count):
                changed = update(self.density.value_and_grad, state)
                for old, new in zip(state, changed, strict=False):
                    old.copy_(new)
            return state[0].new_ones((), dtype=torch.bool)

        return advance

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
            return overflows(partial(self.density.run, point))

    def probabilities(self) -> list[str]:
        """The sites whose values lie between 0 and 1."""
        sites = self.unpacker._layout.sites
        return [name for name in self.names if is_unit_interval(sites[name].support)]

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
            self.density.couple(state["coupled"], state["coupling"].to(self.density.device))
        if state:
            buffers = {name: each for name, each in state.items() if name != "coupled"}
            self.unpacker.coordinates.load_state_dict(buffers)

    def _function(self) -> CapturedFunction | None:
        return self.density.runs.prepare([self.unpacker.start()])

    def _sites_at(self, point: Tensor) -> list[Tensor]:
        values = self.unpacker.values_at(point, self.density.data.call)
        return [values[name] for name in self.names]
