"""Keeps a result's model and data as they were in the fit, whatever their owner does next.

A call of the result looks at what has changed in the model's reach. A change that leaves the
density at a few draws as it was touches only derived sites, which follow it. Any other is undone
for the length of the call. If that cannot be done, the call names the change.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pyro.infer.autoguide import AutoGuide, AutoMessenger

from pyro_devguide._pyro import peel
from pyro_devguide.capture.guards.memento import Change, Memento, undone
from pyro_devguide.capture.guards.reachable import ReachableState
from pyro_devguide.capture.guards.watch import torch_settings
from pyro_devguide.errors import listed
from pyro_devguide.model.arguments import named_arguments
from pyro_devguide.posterior.draws import Sampler
from pyro_devguide.posterior.fingerprint import MOST_PARTS, Fingerprint

_MOST_TRIED = 6  # Changes, each of which costs some runs of the model to tell apart.


class ChangedError(ValueError):
    """The model or its data are not those of the fit."""


class AsFitted:
    """The model and data of ``sampler``, as they are now.

    Args:
        take: Gives their fingerprint, or None for a model that never repeats.
    """

    def __init__(self, sampler: Sampler, take: Callable[[], Fingerprint | None]) -> None:
        self._sampler = sampler
        self.fingerprint: Fingerprint | None = None

        def run() -> None:
            self.fingerprint = take()

        self._memento: Memento | None = Memento(self._roots(), run)
        self._portable: Any = None
        self._verdict: tuple[Any, list[Change]] | None = self._signature([]), []

    def __getstate__(self) -> dict[str, Any]:
        portable = self._portable if self._memento is None else self._memento.portable()
        return {**vars(self), "_memento": None, "_portable": portable, "_verdict": None}

    def material_changes(self) -> list[Change]:
        """The changes that a call must undo. Raises `ChangedError` if that would not be enough."""
        if self._memento is None:  # By now, a module that was being imported is whole.
            self._memento = Memento(self._roots(), earlier=self._portable)
        changes = self._memento.changes()
        signature = self._signature(changes)
        if signature is None or self._verdict is None or self._verdict[0] != signature:
            self._sampler.forget_recordings()
            self._verdict = None
            self._verdict = signature, self._material(changes)
        return self._verdict[1]

    def _roots(self) -> dict[str, Any]:
        data = self._sampler.data
        arguments = named_arguments(data.user_model, data.call)
        roots = {f"argument {name}": item for name, item in arguments.items()}
        return {"the model": data.user_model, **roots, "the guide": self._own_guide()}

    def _own_guide(self) -> Any:
        """An autoguide reaches nothing but the model and its own parameters."""
        guide = peel(self._sampler.guide)[1]
        return None if isinstance(guide, AutoGuide | AutoMessenger) else guide

    def _signature(self, changes: Sequence[Change]) -> Any:
        """Equal for two equal sets of changes. None if that cannot be told at a glance."""
        if not all(change.is_plain for change in changes):
            return None
        return torch_settings(), [(id(each.holder), each.key, each.new) for each in changes]

    def _material(self, changes: Sequence[Change]) -> list[Change]:
        # A network is put in eval mode for the very purpose of changing its predictions.
        modes = [change for change in changes if change.key == "training"]
        changes = [change for change in changes if change.key != "training"]
        own = [change for change in changes if change.is_users]
        if (fingerprint := self.fingerprint) is None:
            return own
        data = self._sampler.data
        # The fingerprint covers neither the guide nor every minibatch.
        unseen = {id(each) for each in own if each.is_data and data.part_count > MOST_PARTS}
        unseen |= set(map(id, own)) - set(map(id, outside(own, self._own_guide())))

        def changed_sites(some: Sequence[Change]) -> list[str]:
            with undone([*modes, *some]):
                return fingerprint.changed_sites(data, elsewhere=self._portable is not None)

        certain = [change for change in changes if id(change) in unseen]
        if not changed_sites(certain):
            return certain
        if sites := changed_sites(changes):
            lasting = [change.name for change in changes if change.undo is None]
            what = listed(lasting) if lasting else "The model or its data"
            raise ChangedError(
                f"{what} changed after the fit, and with that the density of {listed(sites)}. This "
                "call needs the model as it was fitted. Undo the change, or fit again."
            )
        material = [change for change in changes if change.undo is not None]
        for change in material if 1 < len(material) <= _MOST_TRIED else ():
            rest = [each for each in material if each is not change]
            if id(change) not in unseen and not changed_sites(rest):
                material = rest
        return material


def outside(changes: Sequence[Change], root: Any) -> list[Change]:
    """The changes that lie out of reach of ``root``."""
    state = ReachableState({"root": root})
    places = {(id(each.holder), getattr(each, "key", None)) for each in state.watched}
    places |= {(identity, None) for identity in state.tensors}
    return [change for change in changes if (id(change.holder), change.key) not in places]
