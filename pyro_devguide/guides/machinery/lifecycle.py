"""What every guide does around its draws: set up, move, load, save and copy."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from numbers import Real
from typing import Any, Self

import torch
from pyro import poutine
from pyro.nn import PyroModule

from pyro_devguide._pyro import peel
from pyro_devguide.guides.machinery import store
from pyro_devguide.guides.machinery.moving import (
    Conversion,
    move_attributes,
    overridden,
    request_behind,
)
from pyro_devguide.guides.machinery.names import unshared
from pyro_devguide.model.layout import Placement
from pyro_devguide.placement.ambient import Ambient
from pyro_devguide.placement.choice import Request
from pyro_devguide.placement.evidence import SelfPlaced, rewrap
from pyro_devguide.placement.place import Place, is_half, map_tensors
from pyro_devguide.rng import private_rng

Device = torch.device | str | None
DType = torch.dtype | None
_SHARED_WITH_COPIES = ("_layout", "prototype_trace", "plates")
_PICKLE_FORMAT = 1


def as_float(number: Any) -> Any:
    """Pyro's guides insist on a ``float``; anything but a real number is left to their check."""
    return float(number) if isinstance(number, Real) and not isinstance(number, bool) else number


class Lifecycle(SelfPlaced, PyroModule):
    """The base of both kinds of guide, ``AutoGuide`` and ``AutoMessenger``."""

    _model: Any
    _lazy_groups: tuple[str, ...] = ()
    """For a guide without a name, the attributes under which its parameters will appear."""
    _request = Request()
    _owner: Any = None
    """Set once the parameters exist."""
    _scope: ExitStack | None = None
    """Open while the parameters are being created."""
    _pending: dict[str, Any] | None = None
    """A ``state_dict`` that arrived before there were parameters to take it."""
    _strict = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._owner is None:
            self.initialize(*args, **kwargs)
        else:
            store.refresh(self, self._owner, claim=True)
        return self._run(args, kwargs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        with nullcontext() if self._ambient is None else self._ambient.defaults():
            return super().__call__(*args, **kwargs)

    def initialize(self, *args: Any, **kwargs: Any) -> Self:
        """Create the parameters, given the model's arguments. A second call changes nothing.

        Optimisers, Lightning and ``DistributedDataParallel`` can then see them before any step.
        """
        if self._owner is not None:
            store.refresh(self, self._owner, claim=True)
        elif self._scope is None:
            self._create_parameters(args, kwargs)
        return self

    def _create_parameters(self, args: Any, kwargs: Any) -> None:
        owner, stash = store.Owner(), store.Stash(self, self._lazy_groups)
        try:
            # Hidden from outer handlers, so that no parameter takes on a particle dimension.
            with poutine.block(), torch.inference_mode(False), ExitStack() as self._scope:
                self._set_up(args, kwargs)
                store.register(self, owner)
                # One draw reaches whatever a subclass creates on first use.
                with private_rng(*(p.device for p in self.parameters()), self._device()):
                    self._run(args, kwargs)
            store.register(self, owner)
            if self._pending is None:
                stash.copy_into(self)
            else:
                self._load_pending(self._pending)
        except BaseException:
            stash.put_back()
            raise
        finally:
            self._scope = None
        stash.put_back(unless={slot.name for slot in store.slots(self)})
        self._owner, self._pending = owner, None

    def _set_up(self, args: Any, kwargs: Any) -> None:
        """Choose the place and create the parameters that the first draw needs."""
        raise NotImplementedError

    def _device(self) -> torch.device:
        return Place.default().device if self._ambient is None else self._ambient.place.device

    def _take_up_stored(self) -> None:
        if self._owner is not None:
            store.refresh(self, self._owner, claim=False)

    def _ready(self, args: Any, kwargs: Any) -> None:
        """Bring the parameters up to date for a summary, creating them if need be."""
        if self._owner is not None:
            return self._take_up_stored()
        try:
            self.initialize(*args, **kwargs)
        except TypeError as error:
            if args or kwargs:
                raise
            raise TypeError(
                "This guide has not seen its model run yet. Pass the model's arguments here, or "
                "call guide.initialize(*args) first."
            ) from error

    def placements(self) -> dict[str, Placement]:
        """The device and dtype of each latent site, and what decided them."""
        if self._ambient is None or self._owner is None:
            raise RuntimeError("The guide has no sites yet. Call guide.initialize(*args) first.")
        (device, dtype), ambient = self._ambient.place, self._ambient
        return {
            name: Placement(
                *place,
                ambient.device_source if place.device == device else "prior",
                ambient.dtype_source if place.dtype == dtype else "prior",
            )
            for name, place in self._places().items()
        }

    def _places(self) -> dict[str, Place]:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "model":
            name, value = "_model", (value,)
        super().__setattr__(name, unshared(self, name, value))

    # Moving

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        asked = request_behind(fn)
        if asked == Request():
            return super()._apply(fn, recurse)
        forced = overridden(Ambient(Place.default()), asked)

        def change(tensor: torch.Tensor) -> torch.Tensor:
            if asked.dtype is None or not is_half(asked.dtype):
                return fn(tensor)
            return forced.place_of(Place.of(tensor)).working.move(tensor)

        self._take_up_stored()
        for child in self.children() if recurse else ():
            child._apply(fn if isinstance(child, Lifecycle) else change)
        super()._apply(change, recurse=False)
        move_attributes(self, change)
        self._request = Request(
            asked.device or self._request.device, asked.dtype or self._request.dtype
        )
        if self._ambient is not None:
            self._ambient = overridden(self._ambient, asked)
        self._move_sites(change, forced.place_of)
        if self._owner is not None:
            store.register(self, self._owner)
        return self

    def _move_sites(self, change: Conversion, place_of: Callable[[Place], Place]) -> None:
        raise NotImplementedError

    # Loading and saving

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """As in torch. A guide that has not run keeps the values until its parameters exist."""
        for module in self.modules():
            if isinstance(module, Lifecycle):
                module._strict = strict
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        self._take_up_stored()
        if self._owner is None and self._scope is None:
            self._pending = None
            nested = tuple(f"{prefix}{path}." for path in self._nested_paths())
            existing = self.state_dict(prefix=prefix)
            keys = [k for k in state_dict if k.startswith(prefix) and not k.startswith(nested)]
            self._pending = {k.removeprefix(prefix): state_dict[k].detach().clone() for k in keys}
            for key in set(keys) - existing.keys():
                del state_dict[key]  # Torch's own copy of the dict: the rest loads as usual.
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _nested_paths(self) -> list[str]:
        return [path for path, m in self.named_modules() if path and isinstance(m, Lifecycle)]

    def _load_pending(self, pending: dict[str, Any]) -> None:
        self._pending = None
        current = self.state_dict()
        self._pending = pending
        problems = [
            f"{key!r} is unexpected" for key in pending if self._strict and key not in current
        ]
        problems += [
            f"{key!r} has shape {tuple(value.shape)}, not {tuple(current[key].shape)}"
            for key, value in pending.items()
            if key in current and value.shape != current[key].shape
        ]
        if self._strict:
            nested = tuple(path + "." for path in self._nested_paths())
            missing = current.keys() - pending.keys()
            problems += [f"{k!r} is missing" for k in sorted(missing) if not k.startswith(nested)]
        if problems:
            raise RuntimeError(
                f"The state_dict loaded into this {type(self).__name__} does not fit its model: "
                + "; ".join(problems[:10])
            )
        with torch.no_grad():
            for key in pending.keys() & current.keys():
                current[key].copy_(Place.of(current[key]).move(pending[key]))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._take_up_stored()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: value for key, value in (self._pending or {}).items()})

    def _state(self) -> dict[str, Any]:
        """The attributes that a copy takes over. Pyro's version would clear the live guide's."""
        self._take_up_stored()
        state = PyroModule.__getstate__(self).copy()
        return state | {"master": None} if "master" in state else state

    def _needs_model(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        state = self._state()
        parts = None if self._model is None else peel(self._model[0])
        needed = self._owner is None or self._needs_model()
        state["_model"] = parts if needed and _can_pickle(parts) else None
        for name in ("init_loc_fn", "_init_transform_fn"):
            if self._owner is not None and not _can_pickle(state.get(name)):
                state[name] = None
        return state | {"_format": _PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_format", _PICKLE_FORMAT) > _PICKLE_FORMAT:
            raise pickle.UnpicklingError("This guide was saved by a newer pyro_devguide: upgrade.")
        parts = state["_model"]
        super().__setstate__(state | {"_model": parts and (rewrap(*parts),)})
        if self._owner is not None:
            self._owner = store.Owner()
            store.mark(self, self._owner)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        state = self._state()
        # The copy serves the same model, and shares the records that nobody changes.
        shared = {name: state.pop(name) for name in _SHARED_WITH_COPIES if name in state}
        if (model := state.pop("_model")) is not None:
            handlers, inner = peel(model[0])
            model = handlers, memo.get(id(inner), inner)

        def copy_values(tensor: torch.Tensor) -> torch.Tensor:
            # Flows cache their last draw, whose graph cannot be copied; and not every device
            # can copy a whole storage, as torch would.
            if not (tensor.is_leaf and tensor.requires_grad) and type(tensor) is torch.Tensor:
                memo.setdefault(id(tensor), tensor.detach().clone())
            return tensor

        for module in store.own_modules(self):
            map_tensors(copy_values, [*vars(module).values()])
        clone.__setstate__(copy.deepcopy(state, memo) | shared | {"_model": model})
        return clone


def _can_pickle(thing: Any) -> bool:
    try:
        pickle.dumps(thing)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return False
    return True
