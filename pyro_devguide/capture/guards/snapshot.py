"""Tells in one call to C that nothing has changed since guards last held.

A compiled step is over in less time than Python takes to ask a few dozen questions. A snapshot
only ever saves those: where it sees a difference, the guards themselves decide.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from importlib.resources import files
from operator import getitem
from typing import Any

import numpy as np
from torch import Tensor

from pyro_devguide.capture.guards.watch import Gauge, Slot
from pyro_devguide.capture.runtime import compiler
from pyro_devguide.capture.runtime.base import Unavailable
from pyro_devguide.capture.runtime.symbols import address, torch_function

_ITEM, _LENGTH, _SAME, _EQUAL, _MEMORY, _TRAINABLE = range(6)
_PYTHON = (
    *("PyDict_GetItemWithError", "PyObject_Size", "PyObject_CallFunctionObjArgs"),
    *("PyObject_RichCompareBool", "Py_DecRef"),
)
_TORCH = "aoti_torch_get_data_ptr", "_ZNK3c1010TensorImpl13requires_gradEv"


def snapshot(watched: Iterable[Slot | Gauge], tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """A test of whether ``watched``, and the memory and ``requires_grad`` of ``tensors``, are
    still as they are now. With no compiler it always says no."""
    if (checker := _checker(os.environ.get("CC"))) is None:
        return bool
    rows: list[tuple] = []
    kept: list[object] = []
    for each in watched:
        key: Any = (each.key,) if isinstance(each, Slot) else ()
        now = each.read(each.holder, *key)
        kept.append((each, now))
        if each.read is len:
            rows.append((_LENGTH, 0, id(each.holder), 0, now))
        elif type(each.holder) is list:  # What is watched of a list is which items it has.
            items = list(enumerate(each.holder))
            kept.append(items)
            rows.append((_LENGTH, 0, id(each.holder), 0, len(items)))
            rows += [(_SAME, id(getitem), id(each.holder), id(i), id(item)) for i, item in items]
        elif each.read is dict.get and key[0] in each.holder:
            rows.append((_ITEM, 0, id(each.holder), id(key[0]), id(now)))
        else:
            kind, place = (_SAME, id(key[0])) if key else (_EQUAL, 0)
            rows.append((kind, id(each.read), id(each.holder), place, id(now)))
    for tensor in tensors:
        rows.append((_MEMORY, 0, tensor._cdata, 0, tensor.data_ptr()))
        rows.append((_TRAINABLE, 0, tensor._cdata, 0, tensor.requires_grad))
    table = np.array(rows, dtype=np.int64)
    test: Any = partial(checker, ctypes.c_void_p(table.ctypes.data), ctypes.c_int64(len(rows)))
    # The table holds bare addresses. torch will not swap out a tensor that is weakly referenced.
    test.kept = table, kept, list(tensors), list(map(weakref.ref, tensors))
    return test


@cache
def _checker(_compiler: str | None) -> Callable[..., bool] | None:
    addresses = [*(address(ctypes.pythonapi[n]) for n in _PYTHON), *map(torch_function, _TORCH)]
    if not all(addresses):
        return None
    try:
        source = files(__package__).joinpath("snapshot.c").read_text(encoding="utf-8")
        library = compiler.find().load(source)
    except Unavailable:
        return None
    unchanged = ctypes.PYFUNCTYPE(ctypes.c_bool)(("dg_unchanged", library))
    return partial(unchanged, (ctypes.c_void_p * len(addresses))(*addresses))
