"""Tells a model that overflows from one that is outside its support. Both have no density."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.overrides import TorchFunctionMode

from pyro_devguide.calls import tensors_among
from pyro_devguide.errors import INVALID


def overflows(run: Callable[[], object]) -> bool:
    """Whether ``run()`` makes a NaN out of infinities or out of zeros, as ``0 * log(0)`` does.

    A value that fails validation does not count, and nor does the root of a negative number.
    """
    with suppress(*INVALID), _Watch() as watch:
        run()
    return watch.overflowed


class _Watch(TorchFunctionMode):
    """A function mode that notices a result which has overflowed."""

    overflowed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if not (self.overflowed or "empty" in name) and _has_nan(result) and not _has_nan(args):
            is_infinite = any(each.isinf().any() for each in _numbers(args))
            self.overflowed = is_infinite or "div" in name
        return result


def _numbers(items: Any) -> list[Any]:
    return [t for t in tensors_among([items]) if t.is_floating_point() and not t.is_sparse_csr]


def _has_nan(items: Any) -> bool:
    return any(each.isnan().any() for each in _numbers(items))
