"""Joint normal guides. Their mathematics is Pyro's; sites, plates and places are ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pyro.infer import autoguide
from torch.distributions import transform_to

from pyro_devguide.calls import Program
from pyro_devguide.guides.continuous import AutoContinuous
from pyro_devguide.guides.machinery.lifecycle import Device, DType, as_float


class AutoDiagonalNormal(autoguide.AutoDiagonalNormal, AutoContinuous):
    """A normal with diagonal covariance.

    The other arguments are those of `AutoContinuous`.

    Args:
        init_scale: The first scale of each unconstrained value.

    Examples:
        >>> dg.AutoDiagonalNormal(model).initialize(y).loc.shape
        torch.Size([1])
    """

    def __init__(
        self,
        model: Program,
        init_loc_fn: Callable[..., Any] = autoguide.init_to_median,
        init_scale: float = 0.1,
        *,
        create_plates: Callable[..., Any] | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(model, init_loc_fn, as_float(init_scale))
        self._configure(create_plates, device, dtype)


class AutoMultivariateNormal(autoguide.AutoMultivariateNormal, AutoContinuous):
    """A normal with full covariance.

    The other arguments are those of `AutoContinuous`.

    Args:
        init_scale: The first scale of each unconstrained value.

    Examples:
        >>> dg.AutoMultivariateNormal(model).initialize(y).scale_tril.shape
        torch.Size([1, 1])
    """

    def __init__(
        self,
        model: Program,
        init_loc_fn: Callable[..., Any] = autoguide.init_to_median,
        init_scale: float = 0.1,
        *,
        create_plates: Callable[..., Any] | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(model, init_loc_fn, as_float(init_scale))
        self._configure(create_plates, device, dtype)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # A Laplace approximation holds constrained buffers where this class has parameters.
        if prefix + "scale_tril" in state_dict and "scale_tril" not in self._buffers:
            factor = state_dict.pop(prefix + "scale")[:, None] * state_dict.pop(
                prefix + "scale_tril"
            )
            scale = factor.diagonal()
            for name, value in (("scale", scale), ("scale_tril", factor / scale[:, None])):
                transform = transform_to(getattr(self, name + "_constraint"))
                state_dict[f"{prefix}{name}_unconstrained"] = transform.inv(value)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class AutoLowRankMultivariateNormal(autoguide.AutoLowRankMultivariateNormal, AutoContinuous):
    """A normal with low-rank plus diagonal covariance.

    The other arguments are those of `AutoContinuous`.

    Args:
        init_scale: The first scale of each unconstrained value.
        rank: By default, the square root of the vector's length.

    Examples:
        >>> dg.AutoLowRankMultivariateNormal(model, rank=1).initialize(y).cov_factor.shape
        torch.Size([1, 1])
    """

    def __init__(
        self,
        model: Program,
        init_loc_fn: Callable[..., Any] = autoguide.init_to_median,
        init_scale: float = 0.1,
        rank: int | None = None,
        *,
        create_plates: Callable[..., Any] | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(model, init_loc_fn, as_float(init_scale), rank)
        self._configure(create_plates, device, dtype)
