"""Checks that thousands of tensors still have their memory and their ``requires_grad``.

Asking each from Python takes several times as long as a compiled step over all of them, so a
compiled step also gets a few lines of C++ that ask.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor

_WORTH_COMPILING = 200  # Tensors.
_SOURCE = """
#include <c10/core/TensorImpl.h>
extern "C" bool unchanged(c10::TensorImpl** tensors, void** memory, bool* trainable, long count) {
    for (long i = 0; i < count; i++)
        if (tensors[i]->data() != memory[i] || tensors[i]->requires_grad() != trainable[i])
            return false;
    return true;
}
"""
_LINK = (f"-L{Path(torch.__file__).parent / 'lib'}", "-Wl,--no-as-needed", "-lc10")
_requires_grad = attrgetter("requires_grad")


class Census:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._memory = list(map(Tensor.data_ptr, tensors))
        self._trainable = list(map(_requires_grad, tensors))
        self.unchanged: Callable[[], bool] = self._ask_each

    def compile(self) -> None:
        count = len(self._tensors)
        if count < _WORTH_COMPILING or (kernel := _kernel()) is None:
            return
        # torch will not swap out a tensor that is weakly referenced, so these addresses stay valid.
        self._pins = list(map(weakref.ref, self._tensors))
        arguments = (
            (ctypes.c_void_p * count)(*(tensor._cdata for tensor in self._tensors)),
            (ctypes.c_void_p * count)(*self._memory),
            (ctypes.c_bool * count)(*self._trainable),
            ctypes.c_long(count),
        )
        self.unchanged = lambda: kernel(*arguments) or self._ask_each()

    def _ask_each(self) -> bool:
        return (
            list(map(Tensor.data_ptr, self._tensors)) == self._memory
            and list(map(_requires_grad, self._tensors)) == self._trainable
        )


@cache
def _kernel() -> Callable[..., bool] | None:
    with suppress(Exception):  # Python's answer is as right, only slower.
        from torch._inductor.codecache import CppCodeCache

        kernel = ctypes.PyDLL(CppCodeCache.load(_SOURCE, extra_flags=_LINK)._name).unchanged  # type: ignore[union-attr]
        kernel.restype = ctypes.c_bool
        return kernel
    return None
