"""Follow sampled values through torch operators, to learn what depends on them.

Tensors stay plain. Marks are kept by storage, so they survive views, ``detach`` and writes in
place. Operators carry marks from inputs to outputs; the function hook covers the few Python calls
that read a tensor without running an operator on it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import GetSetDescriptorType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import one_hot

from pyro_devguide.calls import tensors_among
from pyro_devguide.capture.record import interpose
from pyro_devguide.capture.record.frames import in_validation
from pyro_devguide.elbo.ancestry import Ancestry, union

_READS = {
    Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__bool__,
    Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__complex__, Tensor.__format__,
    Tensor.__repr__, Tensor.__reduce_ex__,
}  # fmt: skip
_COPIES = {
    torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new, Tensor.__deepcopy__
}  # fmt: skip
_SHAPE_ONLY = {
    "empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_empty",
    "new_zeros", "new_ones", "new_full",
}  # fmt: skip
_LIBRARIES = "torch.distributions.", "pyro.distributions."
_NUMBERS = bool, int, float, torch.Size, type(None)
_INDEX = torch.ops.aten.index.Tensor


def _functions(names: str) -> set:
    found = (getattr(space, name, None) for name in names.split() for space in (torch, Tensor))
    return {
        getattr(f, "__get__", f) if isinstance(f, GetSetDescriptorType) else f for f in found if f
    }


# Common calls that need no look at their operators, which costs several times the call itself.
_DESCRIBE = _functions("shape dtype device ndim requires_grad size dim numel is_floating_point")
_VIEWS = _functions("broadcast_tensors expand unsqueeze squeeze detach")
_COMPUTE = _functions(
    "add sub __rsub__ mul div neg pow __pow__ abs exp log log1p lgamma sigmoid logsumexp softmax "
    "sum eq ne lt le gt ge __eq__ __and__ __or__ remainder clamp gather all any _is_all_true"
)


class _Traits(NamedTuple):
    """What the tracker needs to know of an operator."""

    reveals: bool  # Its inputs' values reach Python, as a number or as a shape.
    random: bool
    view: bool
    shape_only: bool
    written: list[tuple[int, str]]


@functools.cache
def _traits(op: Any) -> _Traits:
    tags = set(op.tags)
    reveals = bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
    random = torch.Tag.nondeterministic_seeded in tags
    shape_only = op.overloadpacket.__name__ in _SHAPE_ONLY
    return _Traits(reveals, random, op.is_view, shape_only, interpose.written_arguments(op))


def _storage(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):  # Sparse tensors and wrappers have none.
        return None


def _may_hide(operands: Sequence[Any]) -> bool:
    """Whether nothing but the tracker would see the operators of a call."""
    plain = Tensor, torch.nn.Parameter
    return interpose.is_alone() and all(type(each) in plain for each in tensors_among(operands))


def _held_by(fn: Any) -> list[Tensor] | None:
    """The tensors of a library's distribution, if those and numbers are all its state."""
    found, pending = [], [fn]
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, Distribution) and type(item).__module__.startswith(_LIBRARIES):
            pending.extend(vars(item).values())
        elif not isinstance(item, _NUMBERS):
            return None
    return found


class Tracker:
    """Dependence on marked tensors. It costs nothing until ``start`` is called.

    ``escaped`` holds the sites whose values have reached Python, and ``random_calls`` counts
    random operators.
    """

    def __init__(self, start_hooks: Callable[[interpose.Hook, interpose.Hook], None]) -> None:
        self.escaped: Ancestry | None = None
        self.random_calls = 0
        self._start_hooks, self._started, self._reads_are_internal = start_hooks, False, False
        self._storages: WeakKeyDictionary[Any, Ancestry | None] = WeakKeyDictionary()
        # table[z] depends on z although the storage it views does not. Tensors are kept alive
        # here so that their ids stay theirs.
        self._views: dict[int, tuple[Tensor, Ancestry | None]] = {}

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._start_hooks(self._on_function, self._on_operator)

    def add_source(self, value: Any, sites: Ancestry | None) -> None:
        """Declare that ``value`` depends on ``sites``."""
        self.start()
        if interpose.AVAILABLE and isinstance(value, Tensor):
            self._mark(value, sites)
        else:
            self.escaped = union(self.escaped, sites)

    def ancestry(self, *values: Any) -> Ancestry | None:
        """The sites that any of the tensors among ``values`` depends on."""
        sites = None
        for tensor in tensors_among(values) if self._started else ():
            if (storage := _storage(tensor)) is not None:
                sites = union(sites, self._storages.get(storage))
            if id(tensor) in self._views:
                sites = union(sites, self._views[id(tensor)][1])
        return sites

    def log_prob(self, fn: Any, value: Any) -> Tensor:
        """``fn.log_prob(value)``. For a plain distribution, its operators need no following."""
        held = _held_by(fn) if self._started else None
        if held is None or not _may_hide([value, *held]):
            return fn.log_prob(value)
        with interpose.functions_unseen(), interpose.operators_unseen():
            result = fn.log_prob(value)
            if (parents := self.ancestry(held)) is not None:
                for tensor in _held_by(fn) or ():  # It may have cached its logits, say.
                    if not any(tensor is known for known in held):
                        self._mark(tensor, parents, as_view=True)
            if (sites := union(parents, self.ancestry(value))) is not None:
                self._mark(result := result.clone(), sites)  # It may have been one that it holds.
        return result

    def _mark(self, tensor: Tensor, sites: Ancestry | None, *, as_view: bool = False) -> None:
        storage = None if as_view else _storage(tensor)
        if storage is None:
            self._views[id(tensor)] = tensor, union(sites, self.ancestry(tensor))
        else:
            self._storages[storage] = union(sites, self._storages.get(storage))

    def _pass_on(self, sites: Ancestry | None, result: Tensor) -> None:
        """Give a function's result the marks that its operators have not."""
        own = self.ancestry(result)
        if union(own, sites) is not own:
            self._mark(result, sites, as_view=True)

    def _escape(self, sites: Ancestry | None) -> None:
        if sites is not None and not in_validation():
            self.escaped = union(self.escaped, sites)

    def _on_operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        traits = _traits(op)
        self.random_calls += traits.random
        # In inference mode, reshape() and to() arrive whole: declared as views, they may copy.
        view = traits.view and (
            not isinstance(result, Tensor) or _storage(result) is _storage(args[0])
        )
        if traits.shape_only or (view and id(args[0]) not in self._views):
            return result
        sites = self.ancestry(*args, *kwargs.values())
        if sites is None:
            return result
        if op is _INDEX:  # Only boolean masks decide the shape of the result.
            masks = [i for i in tensors_among(args[1]) if i.dtype in (torch.bool, torch.uint8)]
            self._escape(self.ancestry(masks))
        elif traits.reveals and not self._reads_are_internal:
            self._escape(sites)
        written = [args[i] if i < len(args) else kwargs.get(key) for i, key in traits.written]
        for tensor in tensors_among((result, written)):
            self._mark(tensor, sites, as_view=view)
        return result

    def _on_function(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in _DESCRIBE:
            return func(*args, **kwargs)
        if (func in _COMPUTE or (func in _VIEWS and not self._views)) and _may_hide(args):
            return self._call_unseen(func, args, kwargs)
        if func is Tensor.__getitem__ or func is Tensor.__setitem__:
            return self._index(func, args)
        if func is one_hot and (args[1] if args[1:] else kwargs.get("num_classes", -1)) != -1:
            return self._call_reading_internally(func, args, kwargs)  # It only checks the range.
        if func in _READS:
            self._escape(self.ancestry(args[0]))
            if func is Tensor.__bool__ and _may_hide(args):
                return self._call_unseen(func, args, kwargs)
        result = func(*args, **kwargs)
        copies = func in _COPIES or (self._views and func == Tensor.data.__get__)  # type: ignore[attr-defined]
        if copies:
            self._pass_on(self.ancestry(*args, *kwargs.values()), result)
        return result

    def _call_unseen(self, func: Any, args: Sequence[Any], kwargs: dict) -> Any:
        if "out" in kwargs:
            return func(*args, **kwargs)
        with interpose.operators_unseen():
            result = func(*args, **kwargs)
        if func in _COMPUTE and (sites := self.ancestry(*args, *kwargs.values())) is not None:
            for tensor in tensors_among([result]):
                self._mark(tensor, sites)
        return result

    def _call_reading_internally(self, func: Any, args: Sequence[Any], kwargs: dict) -> Any:
        self._reads_are_internal = True
        try:
            return func(*args, **kwargs)
        finally:
            self._reads_are_internal = False

    def _index(self, func: Any, args: Sequence[Any]) -> Any:
        """Torch reads a 0-dim index as a number, but the number never reaches the program."""
        key = args[1] if isinstance(args[1], tuple) else (args[1],)
        for item in key:
            if isinstance(item, slice):
                self._escape(self.ancestry(item.start, item.stop, item.step))
            elif isinstance(item, Tensor) and item.dtype == torch.bool and not item.dim():
                self._escape(self.ancestry(item))
        sites = self.ancestry(key)
        if sites is None:
            return func(*args)
        result = self._call_reading_internally(func, args, {})
        if result is None:
            self._mark(args[0], sites)
        else:
            self._pass_on(sites, result)
        return result
