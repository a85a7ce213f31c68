"""See through ``to_event``, ``mask`` and ``expand`` to the distribution underneath."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyro.distributions
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from pyro.distributions.util import scale_and_mask, sum_rightmost
from torch import Tensor
from torch.distributions import Independent

from pyro_devguide import _pyro

# Exact types: a subclass may define its density differently.
_WRAPPERS = {Independent, pyro.distributions.Independent, MaskedDistribution, ExpandedDistribution}


def _wrappers(fn: Any) -> Iterator[Any]:
    while type(fn) in _WRAPPERS:
        yield fn
        fn = fn.base_dist


def unwrapped(fn: Any) -> Any:
    while type(fn) in _WRAPPERS:
        fn = fn.base_dist
    return fn


def is_masked(fn: Any) -> bool:
    return any(isinstance(wrapper, MaskedDistribution) for wrapper in _wrappers(fn))


def rewrapped(fn: Any, term: Tensor) -> Tensor:
    """Do to ``term`` what ``fn`` does to the log density of ``unwrapped(fn)``."""
    for wrapper in reversed(list(_wrappers(fn))):
        if isinstance(wrapper, Independent):
            term = sum_rightmost(term, wrapper.reinterpreted_batch_ndims)
        elif isinstance(wrapper, MaskedDistribution):
            term = scale_and_mask(term, mask=_pyro.mask_of(wrapper))
        else:
            term = term.expand(torch.broadcast_shapes(term.shape, wrapper.batch_shape))
    return term
