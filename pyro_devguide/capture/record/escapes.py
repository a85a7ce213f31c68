"""Intercepts, for the recorder, tensor methods that bypass the dispatcher, such as ``tolist``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_devguide.capture.ir.tape import Uncapturable
from pyro_devguide.capture.record.recorder import Recorder
from pyro_devguide.capture.record.unfused import unfused

_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__reduce_ex__}
# The dispatcher sees these too, except inside a constructor such as ``torch.Tensor([a, b])``.
_CONVERSIONS = {Tensor.__float__, Tensor.__int__}
_READERS |= {*_CONVERSIONS, Tensor.__index__}
_PRINTERS = {Tensor.__repr__, Tensor.__format__}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_REFUSED = {
    Tensor.data.__set__: "it assigns to a tensor's .data",  # type: ignore[attr-defined]
    Tensor.backward: "it calls backward() itself",
    Tensor.apply_: "it calls apply_()",
    Tensor.__deepcopy__: "it deep-copies a tensor",
}
_WATCHED = {*_READERS, *_PRINTERS, *_CONSTRUCTORS, *_REFUSED}
_WATCHED |= {Tensor.register_hook, Tensor.__getitem__, torch.nn.functional.one_hot}


@contextmanager
def running(recorder: Recorder) -> Iterator[None]:
    """Record the user's code in this block."""
    with unfused(), _Escapes(recorder), recorder:
        yield


class _Escapes(TorchFunctionMode):
    """The function mode that shows the recorder what the dispatcher would not."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _WATCHED or self.recorder.failure is not None:
            return func(*args, **kwargs)
        if func is Tensor.__getitem__:
            return self._index(*args)
        if func is torch.nn.functional.one_hot:
            return _one_hot(*args, **kwargs)
        if func in _PRINTERS and args[0].is_floating_point():
            with self._paused():  # Text for a log. An integer may be part of a site's name.
                return func(*args, **kwargs)
        if func in _CONSTRUCTORS:
            return _constructed(func, args, kwargs)
        read = args[0]
        if func is Tensor.__int__ and read.is_floating_point():
            read = read.detach().trunc()  # All that Python will see, and it may well come up again.
        with self._paused():
            self.recorder.attempt(self._note, func, read)
        return func(*args, **kwargs)

    def _note(self, func: Any, tensor: Tensor) -> None:
        if func in _REFUSED:
            raise Uncapturable(_REFUSED[func])
        if func is Tensor.register_hook:
            self.recorder.hides_gradients = True
        else:
            self.recorder.assume_unchanged(tensor, False, func in _CONVERSIONS)

    def _index(self, tensor: Tensor, index: Any) -> Tensor:
        """torch reads a 0-dim index into Python. For a sampled one, gather instead."""
        items = list(index) if type(index) is tuple else [index]
        if not any(map(self._is_sampled_integer, items)) or not all(map(_is_plain, items)):
            return tensor[index]
        dim = 0
        for place, item in enumerate(items):
            if item is Ellipsis:
                dim = tensor.dim() - sum(later is not None for later in items[place + 1 :])
            elif isinstance(item, Tensor):
                tensor = tensor[(slice(None),) * dim + (item.reshape(1),)]
                items[place] = 0
            dim += item is not None and item is not Ellipsis
        return tensor[tuple(items)]

    def _is_sampled_integer(self, item: Any) -> bool:
        if not (isinstance(item, Tensor) and _is_plain(item)):
            return False
        with self._paused():
            window = self.recorder.attempt(self.recorder.memory.read, item)
        return window is not None and window.value.varies

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self.recorder.paused = True
        try:
            yield
        finally:
            self.recorder.paused = False


def _constructed(func: Any, args: tuple, kwargs: dict) -> Tensor:
    """``torch.tensor([a, b])`` reads ``a`` and ``b`` unseen, so give it zeros and copy them in."""
    found: list[tuple[tuple, Tensor]] = []

    def blanked(item: Any, index: tuple = ()) -> Any:
        if isinstance(item, list | tuple):
            return [blanked(inner, (*index, i)) for i, inner in enumerate(item)]
        if isinstance(item, Tensor) and index:
            found.append((index, item))
            return torch.zeros_like(item)
        return item

    result = func(*map(blanked, args), **{key: blanked(item) for key, item in kwargs.items()})
    for index, item in found:
        result.detach()[index] = item.detach().reshape(())
    return result


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own version reads the indices into Python to check their range."""
    if num_classes < 0 or tensor.dtype is not torch.int64:
        return torch.nn.functional.one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter(-1, tensor.unsqueeze(-1), 1)


def _is_plain(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.dim() == 0 and item.dtype in (torch.int64, torch.int32)
    return item is None or item is Ellipsis or type(item) in (int, slice)
