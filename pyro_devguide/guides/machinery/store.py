"""Keep a guide's parameters and Pyro's param store in step, without sharing them between guides.

Two guides of one class use the same names, and Pyro's names must stay. So each tensor has an
owner. A guide puts its own tensors back under their names whenever it runs, and takes a stored
value only if no other guide owns it, which means that the user has put it there.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyro
import torch
from pyro.nn import PyroModule
from pyro.params.param_store import param_with_module_name
from torch.distributions import constraints
from torch.utils.weak import WeakIdKeyDictionary

from pyro_devguide import _pyro
from pyro_devguide.placement.evidence import SelfPlaced
from pyro_devguide.placement.place import Place

# Not an attribute of the tensor, which copies and saved files would carry along.
_OWNERS: Any = WeakIdKeyDictionary()


class Owner:
    """Stands for one guide in the table of owners, without keeping the guide alive."""


class ParameterSlot(NamedTuple):
    """Where a module keeps one parameter, and how the store knows it."""

    name: str
    module: torch.nn.Module
    attribute: str
    constraint: Any

    @property
    def tensor(self) -> Any:
        return self.module._parameters[self.attribute]


def is_global() -> bool:
    return not pyro.settings.get("module_local_params")


def own_modules(guide: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """A guide and its submodules, less the guides nested in it, which look after themselves."""
    pending = [guide]
    while pending:
        yield (module := pending.pop())
        pending += [m for m in module.children() if not isinstance(m, SelfPlaced)]


def slots(guide: PyroModule) -> Iterator[ParameterSlot]:
    """The guide's own parameters, under the names that Pyro gives them."""
    pending = [guide]
    while pending:
        module = pending.pop()
        prefix, declared = _pyro.prefix_of(module), _pyro.declared_params(module)
        for attribute in module._parameters:
            stem = attribute.removesuffix("_unconstrained")
            if stem != attribute and stem in declared:
                yield ParameterSlot(prefix + stem, module, attribute, declared[stem][0])
            elif module._parameters[attribute] is not None:
                yield ParameterSlot(prefix + attribute, module, attribute, constraints.real)
        for key, child in module.named_children():
            if not isinstance(child, PyroModule):
                for path, _ in child.named_parameters():
                    parent, _, attribute = path.rpartition(".")
                    name = param_with_module_name(prefix + key, path)
                    yield ParameterSlot(
                        name, child.get_submodule(parent), attribute, constraints.real
                    )
            elif not isinstance(child, SelfPlaced):
                pending.append(child)


def register(guide: PyroModule, owner: Owner) -> None:
    """Put the guide's parameters into the store, whatever it holds now."""
    if is_global():
        for slot in slots(guide):
            if _OWNERS.get(slot.tensor, owner) is not owner and slot.module is guide:
                _replace(slot, slot.tensor)  # Pyro took it from the store when it was created.
            _put(slot, owner)


def refresh(guide: PyroModule, owner: Owner, claim: bool) -> None:
    """Take up values that the user has stored; with ``claim``, put all others back as well."""
    if not is_global():
        return
    stored_params = _pyro.stored_tensors()
    for slot in slots(guide):
        stored = stored_params.get(slot.name)
        if stored is slot.tensor:
            continue
        if stored is not None and _OWNERS.get(stored, owner) is owner:
            _check_shape(slot, stored)
            # A new parameter, as in Pyro, so that optimisers take up their restored state too.
            _replace(slot, stored)
        elif not claim:
            continue
        _put(slot, owner)


@contextmanager
def creating(guide: PyroModule, path: str, owner: Owner | None) -> Iterator[None]:
    """Surrounds the creation of one more parameter in a guide that is already running."""
    store, name = pyro.get_param_store(), _pyro.prefix_of(guide) + path
    if name in store and _pyro.stored_tensors()[name] in _OWNERS:
        del store[name]  # Pyro would hand over the other guide's tensor itself.
    yield
    if owner is not None and name in store:
        _OWNERS[_pyro.stored_tensors()[name]] = owner


def mark(guide: PyroModule, owner: Owner) -> None:
    """Record the owner of a guide's parameters, and leave the store alone."""
    for slot in slots(guide):
        _OWNERS[slot.tensor] = owner


def _replace(slot: ParameterSlot, source: torch.Tensor) -> None:
    value = Place.of(slot.tensor).move(source.detach()).clone()
    slot.module._parameters[slot.attribute] = torch.nn.Parameter(value, slot.tensor.requires_grad)


def _put(slot: ParameterSlot, owner: Owner) -> None:
    _pyro.put_param(slot.name, slot.tensor, slot.constraint)
    _OWNERS[slot.tensor] = owner


def _check_shape(slot: ParameterSlot, stored: torch.Tensor) -> None:
    if stored.shape != slot.tensor.shape:
        raise ValueError(
            f"The param store holds {slot.name!r} with shape {tuple(stored.shape)}, but this guide "
            f"needs {tuple(slot.tensor.shape)}. If it is left from another model, call "
            "pyro.clear_param_store()."
        )


class Stash:
    """The entries under a new guide's name, set aside while the guide creates its own tensors."""

    def __init__(self, guide: PyroModule, lazy_groups: Iterable[str]) -> None:
        store = pyro.get_param_store()
        nested = tuple(
            _pyro.prefix_of(module)
            for module in guide.modules()
            if module is not guide
            and isinstance(module, PyroModule)
            and isinstance(module, SelfPlaced)
        )
        prefixes = _pyro.prefix_of(guide) or tuple(group + "." for group in lazy_groups)
        existing = {slot.name for slot in slots(guide)}
        names = [
            name
            for name in store
            if name in existing or (name.startswith(prefixes) and not name.startswith(nested))
        ]
        self.entries = {name: _pyro.pop_param(name) for name in names}

    def copy_into(self, guide: PyroModule) -> None:
        """Start from the stored values, as Pyro's guides do."""
        for slot in slots(guide):
            stored, _ = self.entries.get(slot.name, (None, None))
            if stored is None or (stored in _OWNERS and stored.shape != slot.tensor.shape):
                continue
            _check_shape(slot, stored)
            with torch.no_grad():
                slot.tensor.copy_(Place.of(slot.tensor).move(stored))

    def put_back(self, unless: Container[str] = ()) -> None:
        """Return the entries to the store."""
        for name, entry in self.entries.items():
            if name not in unless:
                _pyro.put_param(name, *entry)
