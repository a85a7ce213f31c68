"""Hands a recorded run stand-ins for the values that would tie its tape to that one run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_devguide.capture.ir.tape import Read
from pyro_devguide.capture.record import numbers, selections


class Following(TorchFunctionMode):
    """Makes ``item()`` return a followed number, and gives torch tensors in place of those.

    ``reads`` are those of a plain run that should be followed too. If a mask is among them, masks
    give selections. In the modules that made them, ``int`` and ``float`` give followed numbers.
    """

    def __init__(self, reads: Iterable[Read] = ()) -> None:
        super().__init__()
        reads = list(reads)
        self.masks = any(read.is_mask for read in reads)
        self._scopes = {id(r.scope): r.scope for r in reads if r.scope and not r.is_mask}

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with ExitStack() as undo:
            for scope in self._scopes.values():
                for name in numbers.CONVERSIONS.keys() - scope.keys():
                    scope[name] = numbers.CONVERSIONS[name]
                    undo.callback(scope.pop, name)
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.item and numbers.is_followable(args[0]):
            return numbers.followed(args[0])
        if not self.masks:
            return numbers.call_with_tensors(func, args, kwargs or {})
        return numbers.call_with_tensors(
            lambda *a, **k: selections.call(func, a, k), args, kwargs or {}
        )
