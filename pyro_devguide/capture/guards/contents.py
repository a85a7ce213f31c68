"""Reads the state of objects that keep it outside Python attributes, as arrays and tables do."""

from __future__ import annotations

import array
import ctypes
import functools
import gc
import io
import mmap
import operator
import threading
import types
import zlib
from abc import ABC
from collections import deque
from typing import Any

import numpy as np

LARGE = 1 << 16  # Bytes.
BUFFERS: Any = (array.array, bytearray, memoryview, mmap.mmap, ctypes.Array, ctypes.c_int.__base__)
WRAPPERS: Any = (  # All their state is in the objects that they refer to.
    *(type(functools.lru_cache(len)), types.MappingProxyType, types.CellType, slice),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_FOLLOWED = (dict, list, tuple, set, deque, functools.partial, types.SimpleNamespace)
_STATELESS = (  # As far as a model's results go.
    *(io.IOBase, type(threading.Lock()), type(threading.RLock()), type(vars(ABC)["_abc_impl"])),
    *(threading.local, BaseException),
)
_IMMUTABLE_TYPE = 1 << 8  # The flag of a type that is written in C.


def is_table(item: Any) -> bool:
    return type(item).__module__.startswith("pandas") and hasattr(item, "to_numpy")


def size_of(item: Any) -> int:
    """About how many bytes `contents` reads."""
    if isinstance(item, np.ndarray):
        return item.nbytes
    return 8 * item.size if is_table(item) else 0


def contents(item: Any) -> Any:
    """A value that changes with an array, a table or a buffer. A large one is not copied."""
    if is_table(item):
        parts = [column for _, column in item.items()] if item.ndim == 2 else [item]
        labels = [_labels(axis) for axis in getattr(item, "axes", ())]
        return labels, [(part.name, part.dtype, contents(part.to_numpy())) for part in parts]
    if isinstance(item, np.ma.MaskedArray):
        return contents(item.data), contents(item.mask)
    if isinstance(item, BUFFERS):
        item = np.frombuffer(bytes(item) if isinstance(item, memoryview) else item, np.uint8)
    if not isinstance(item, np.ndarray):
        return repr(item)
    if item.dtype.hasobject:
        return repr(item.tolist())
    memory = np.asarray(item).ravel("K").view(np.uint8).data
    return (
        item.shape,
        item.strides,
        item.dtype,
        bytes(memory) if item.nbytes < LARGE else zlib.crc32(memory),
    )


def _labels(index: Any) -> Any:
    return repr(index) if type(index).__name__ == "RangeIndex" else contents(index.to_numpy())


class Referents:
    """What a wrapper refers to, in any order, since using a cache reorders it."""

    def __init__(self, wrapper: Any) -> None:
        self.objects = gc.get_referents(wrapper)

    def __eq__(self, other: Any) -> bool:
        return set(map(id, self.objects)) == set(map(id, other.objects))


@functools.lru_cache(maxsize=1024)
def hides_state(kind: Any) -> bool:
    """Whether C code keeps state in such objects that may change, and that we cannot read."""
    native = next(filter(_is_native, kind.__mro__), None)
    if native is None or issubclass(kind, (*_FOLLOWED, *_STATELESS)):
        return False
    is_a_value = native.__hash__ not in (None, object.__hash__)  # type: ignore[comparison-overlap]
    is_named = "__name__" in dir(native) or native.__dictoffset__
    is_code = "__get__" in vars(native) or ("__call__" in vars(native) and is_named)
    # The recorder sees a draw from torch's generators, and `Referents` a cache's links.
    return not (
        is_a_value or is_code or kind.__module__.partition(".")[0] in ("torch", "functools")
    )


def _is_native(kind: type) -> bool:
    made_in_c = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    has_fields = kind.__basicsize__ > object.__basicsize__
    return has_fields and (made_in_c or bool(kind.__flags__ & _IMMUTABLE_TYPE))
