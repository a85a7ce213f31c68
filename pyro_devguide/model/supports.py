"""Maps from unconstrained space onto the supports of sites."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from pyro.distributions.constraints import corr_matrix
from torch.distributions import Transform, biject_to, constraints
from torch.distributions.constraints import Constraint
from torch.distributions.transforms import ComposeTransform, IndependentTransform

from pyro_devguide.placement.place import Place, is_half, map_tensors, tensors_in

_CONSTANTS = (constraints.positive, constraints.nonnegative, constraints.unit_interval)
_DEFINITE = (type(constraints.positive_definite), type(constraints.positive_semidefinite))


def core(support: Any) -> Any:
    """A support without its ``independent`` wrappers. A mixture's is its components'."""
    while isinstance(support, constraints.independent | constraints.MixtureSameFamilyConstraint):
        support = support.base_constraint
    return support


def is_half_line(support: Any) -> bool:
    """Whether a support has a lower bound and no upper one, as a scale's has."""
    return hasattr(core(support), "lower_bound") and not hasattr(core(support), "upper_bound")


def is_unit_interval(support: Any) -> bool:
    return core(support) is constraints.unit_interval


def has_bounds(support: Constraint | None) -> bool:
    """Whether the model built this support from values, which may differ in the next call."""
    support = core(support)
    if any(support is constant for constant in _CONSTANTS):
        return False
    if hasattr(support, "lower_bound") or hasattr(support, "upper_bound"):
        return True
    return next(tensors_in(support), None) is not None


def snapshot(support: Any, place: Place) -> Any:
    """Copy a support to ``place``, undoing plates' expansion so that it fits any batch size."""

    def compact(bound: torch.Tensor) -> torch.Tensor:
        for dim, stride in enumerate(bound.stride()):
            if stride == 0 and bound.size(dim) > 1:
                bound = bound.narrow(dim, 0, 1)
        return place.move(bound.detach().clone())

    return map_tensors(compact, support)


def unmixed(support: Any) -> Constraint:
    """A mixture's support as one that torch can map onto. Any other is returned as it is."""
    inner = support
    while isinstance(inner, constraints.independent):
        inner = inner.base_constraint
    if not isinstance(inner, constraints.MixtureSameFamilyConstraint):
        return support
    hull = _covering(core(inner))
    extra_dims = support.event_dim - hull.event_dim
    return constraints.independent(hull, extra_dims) if extra_dims else hull


def bijection(support: Constraint) -> Transform:
    """Torch's ``biject_to``, extended to the mixtures and matrices that it leaves out."""
    inner = core(support)
    try:
        transform = biject_to(unmixed(support))
        is_correlation = isinstance(inner, type(corr_matrix))
        return ComposeTransform([transform, _UnitDiagonal()]) if is_correlation else transform
    except NotImplementedError:
        if not isinstance(inner, (*_DEFINITE, type(constraints.lower_cholesky))):
            raise
    transform = _CholeskyEntries(squared=isinstance(inner, _DEFINITE))
    extra_dims = support.event_dim - inner.event_dim
    return IndependentTransform(transform, extra_dims) if extra_dims else transform


def _covering(components: Any) -> Any:
    """The smallest interval that holds those of a mixture's components."""
    hull = copy.copy(components)
    for name, extreme in (("lower_bound", torch.amin), ("upper_bound", torch.amax)):
        if isinstance(bound := getattr(components, name, None), torch.Tensor) and bound.dim():
            setattr(hull, name, extreme(bound, -1))
    return hull


def is_elementwise(transform: Transform) -> bool:
    """Whether each entry depends on one input alone, so that quantiles pass through."""
    while isinstance(transform, IndependentTransform):
        transform = transform.base_transform
    return transform.domain.event_dim == 0


def round_into(value: torch.Tensor, support: Any, place: Place) -> torch.Tensor:
    """Move a value to ``place`` without letting half precision round it off its support."""
    if value.dtype == place.dtype or not is_half(place.dtype):
        return place.move(value)
    support, limits = core(support), torch.finfo(place.dtype)
    value = place.working.move(value).clamp(-limits.max, limits.max)
    if isinstance(support, type(constraints.simplex)):
        rounded = place.move(value.clamp(min=limits.tiny))
        largest = torch.zeros_like(value).scatter(-1, value.argmax(-1, keepdim=True), 1.0)
        excess = rounded.float().sum(-1, keepdim=True) - 1
        return place.move(rounded - largest * excess.detach())
    if (lower := getattr(support, "lower_bound", None)) is not None:
        value = value.clamp(min=lower + abs(lower) * limits.eps + limits.tiny)
    if (upper := getattr(support, "upper_bound", None)) is not None:
        value = value.clamp(max=upper - abs(upper) * limits.eps - limits.tiny)
    return place.move(value)


class Rounding(Transform):
    """`round_into` as the last step of a distribution, which scores the unrounded value."""

    bijective = True
    domain = codomain = constraints.real

    def __init__(self, support: Any, place: Place) -> None:
        super().__init__(cache_size=1)
        self.support, self.place = support, place

    def _call(self, x: torch.Tensor) -> torch.Tensor:
        return round_into(x, self.support, self.place)

    def _inverse(self, y: torch.Tensor) -> torch.Tensor:
        return self.place.working.move(y)

    def log_abs_det_jacobian(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(x)


class _UnitDiagonal(Transform):
    """Makes a correlation matrix's diagonal exact, so that its rounding is not taken for spread."""

    bijective = True
    domain = codomain = corr_matrix

    def with_cache(self, cache_size: int = 1) -> Transform:
        return _UnitDiagonal(cache_size)

    def _call(self, x: torch.Tensor) -> torch.Tensor:
        return x.masked_fill(torch.eye(x.size(-1), dtype=torch.bool, device=x.device), 1.0)

    def _inverse(self, y: torch.Tensor) -> torch.Tensor:
        return y

    def log_abs_det_jacobian(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(x.shape[:-2])


class _CholeskyEntries(Transform):
    r"""From the entries of a Cholesky factor :math:`L` to :math:`L`, or to :math:`L L^T`.

    The input holds the logarithm of the diagonal, then the entries below it row by row.
    """

    bijective = True
    domain = constraints.real_vector

    def __init__(self, squared: bool, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.squared = squared
        self.codomain = constraints.positive_definite if squared else constraints.lower_cholesky

    def with_cache(self, cache_size: int = 1) -> Transform:
        return _CholeskyEntries(self.squared, cache_size)

    def forward_shape(self, shape: Any) -> torch.Size:
        order = math.isqrt(2 * int(shape[-1]))
        return torch.Size((*shape[:-1], order, order))

    def inverse_shape(self, shape: Any) -> torch.Size:
        return torch.Size((*shape[:-2], shape[-1] * (shape[-1] + 1) // 2))

    def _call(self, x: torch.Tensor) -> torch.Tensor:
        order = self.forward_shape(x.shape)[-1]
        steps = torch.arange(order, device=x.device)
        positions = order + (steps * (steps - 1) // 2)[:, None] + steps
        below = x[..., positions.tril(-1)].tril(-1)
        factor = below + x[..., :order].exp().diag_embed()
        if not self.squared:
            return factor
        product = factor @ factor.mT
        return (product + product.mT) / 2  # Validation asks for exact symmetry.

    def _inverse(self, y: torch.Tensor) -> torch.Tensor:
        factor = torch.linalg.cholesky(y) if self.squared else y
        rows, columns = torch.tril_indices(y.size(-1), y.size(-1), -1, device=y.device)
        return torch.cat([factor.diagonal(0, -2, -1).log(), factor[..., rows, columns]], -1)

    def log_abs_det_jacobian(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        order = y.size(-1)
        if not self.squared:
            return x[..., :order].sum(-1)
        powers = torch.arange(order + 1, 1, -1, dtype=x.dtype, device=x.device)
        return order * math.log(2) + (powers * x[..., :order]).sum(-1)
