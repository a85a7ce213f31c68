"""The attributes, entries and variables that a step assigns, and so a graph must assign too.

What a step leaves there is taken apart. Its tensors become outputs of the graph, and after each run
new objects are built around them. What the next step reads of it is carried: an input as well.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_devguide.capture import Uncapturable
from pyro_devguide.capture.guards.traced import TracedState
from pyro_devguide.capture.guards.watch import MISSING, WRITERS, Gauge, Slot, identity, same
from pyro_devguide.capture.record.memory import Memory
from pyro_devguide.capture.record.numbers import FollowedNumber, dtype_for
from pyro_devguide.svi.parts import Parts, is_lasting


class Carried:
    """The values that a step takes over from the one before, as arguments of its graph.

    Those are all their tensors, and the numbers that are ``moving``, by place among the leaves.
    """

    def __init__(
        self, slots: list[Slot], shared: dict[int, Any], moving: set[int], device: torch.device
    ) -> None:
        self.slots, self.shared = slots, shared
        self._parts = parts = self._taken_apart()
        self._form = parts.form
        self.numbers = {
            i: torch.empty((), dtype=dtype_for(parts.leaves[i], device), device=device)
            for i in sorted(moving)
        }
        leaves = list(enumerate(parts.leaves))
        self._places = [i for i, leaf in leaves if i in moving or isinstance(leaf, Tensor)]
        self._fixed = [(i, x) for i, x in leaves if not (i in moving or isinstance(x, Tensor))]

    def fits(self) -> bool:
        """Whether the slots hold what the graph was made for. Call it before the rest."""
        self._parts = parts = self._taken_apart()
        return parts.form == self._form and all(same(parts.leaves[i], x) for i, x in self._fixed)

    def originals(self) -> list[Any]:
        return [self._parts.leaves[i] for i in self._places]

    def load(self) -> list[Tensor]:
        return [
            self.numbers[i].fill_(leaf) if i in self.numbers else leaf.detach().contiguous()
            for i, leaf in zip(self._places, self.originals(), strict=True)
        ]

    @contextmanager
    def standing_in(self) -> Iterator[list[Tensor]]:
        """Put copies in the slots for a while. Yields their tensors."""
        if not self.fits():
            raise Uncapturable(f"each step changes {self.slots[0].name}")
        leaves, tensors = list(self._parts.leaves), []
        for i, loaded in zip(self._places, self.load(), strict=True):
            if i in self.numbers:
                tensors.append(loaded.detach())
                leaves[i] = FollowedNumber(leaves[i], tensors[-1])
            else:
                tensors.append(loaded.requires_grad_(leaves[i].requires_grad).clone())
                leaves[i] = tensors[-1]
        with ExitStack() as undo:
            for slot, value in zip(self.slots, self._parts.rebuilt(leaves), strict=True):
                undo.callback(slot.put, slot.now())
                slot.put(value)
            yield tensors

    def _taken_apart(self) -> Parts:
        return Parts([slot.now() for slot in self.slots], self.shared.__contains__)


class _View(NamedTuple):
    """A tensor that shares the memory of ``source``: an argument, by its place, or a tensor."""

    source: int | Tensor
    layout: tuple | None  # None for the source itself.
    detached: bool

    def of(self, arguments: Sequence[Tensor]) -> Tensor:
        base = arguments[self.source] if isinstance(self.source, int) else self.source
        if self.layout is None:
            return base
        shape, strides, offset = self.layout
        base = base.detach() if self.detached else base
        return base.as_strided(shape, strides, base.storage_offset() + offset)


class _Result(NamedTuple):
    """The next of a run's kept outputs. ``kind`` is a number's type, or None for a tensor."""

    kind: Callable | None
    requires_grad: bool


class Assignments:
    """What the forward pass that has just run assigned to the user's slots.

    Attributes:
        obstacle: The name of a slot that a graph could not assign, if there is one.
        tensors: What the graph must return for `assign`.
        successors: By the id of a carried tensor, which of those takes its place.
        covered: The ids of the dicts and cells that are part of what was replaced.
    """

    def __init__(self, state: TracedState, memory: Memory, arguments: Sequence[Tensor]) -> None:
        read = [w for w in state.watched if isinstance(w, Slot) and _is_assigned(w)]
        slots = [*read, *filter(_is_assigned, state.overwritten())]
        self.holders = {id(slot.holder) for slot in slots}
        _, old = self._taken_apart(slots, state)
        self.covered = {id(getattr(item, "__dict__", item)) for item in old.opened}
        outermost = {identity(slot): slot for slot in slots if id(slot.holder) not in self.covered}
        self.slots = [slot._replace(value=None) for slot in outermost.values()]
        self.carried = list({identity(s): s for s in read if identity(s) in outermost}.values())
        self._assigned = set(outermost)
        self._parts, _ = self._taken_apart(self.slots, state)
        new, self.before = self._taken_apart(self.carried, state)
        self.shared = {id(atom): atom for atom in new.atoms.values() if id(atom) in state.seen}
        pairs = enumerate(zip(self.before.leaves, new.leaves, strict=False))
        self.moving = {i for i, (a, b) in pairs if not isinstance(b, Tensor) and not same(a, b)}

        lasting = {*state.seen, *map(id, old.atoms.values())}
        is_known = all(id(a) in lasting or is_lasting(a) for a in self._parts.atoms.values())
        is_steady = new.form == self.before.form
        self.obstacle = None if is_known and is_steady else self._culprit(state, lasting)
        self.tensors: list[Tensor] = []
        places = {id(tensor): i for i, tensor in enumerate(arguments)}
        self._recipes = [self._recipe(leaf, memory, places) for leaf in self._parts.leaves]
        results = {id(tensor): i for i, tensor in enumerate(self.tensors)}
        steps = zip(self.before.leaves, new.leaves, strict=False)
        self.successors = {id(old): results.get(id(leaf)) for old, leaf in steps}
        self._parts.leaves, self._parts.opened = [], []

    @property
    def signature(self) -> str:
        """Equal for two runs that assign alike."""
        recipes = [
            r._replace(source=id(r.source)) if type(r) is _View and type(r.source) is not int else r
            for r in self._recipes
        ]
        return repr((list(map(identity, self.slots)), self._parts.form, recipes))

    def explains(self, changed: Slot | Gauge) -> bool:
        is_undone = id(changed.holder) in self.covered and isinstance(changed.holder, dict)
        return is_undone or identity(changed) in self._assigned

    def assign(self, kept: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
        """Do as the step would have, given a run's values for `tensors`."""
        results, leaves = iter(kept), []
        for recipe in self._recipes:
            if type(recipe) is _View:
                leaves.append(recipe.of(arguments))
            elif type(recipe) is not _Result:
                leaves.append(recipe)
            elif recipe.kind is not None:
                leaves.append(recipe.kind(next(results).item()))
            elif (result := next(results)).requires_grad == recipe.requires_grad:
                leaves.append(result.clone(memory_format=torch.contiguous_format))
            else:
                leaves.append(_Spent.apply(result.detach().requires_grad_()))
        for slot, value in zip(self.slots, self._parts.rebuilt(leaves), strict=True):
            slot.put(value)

    def _taken_apart(self, slots: Sequence[Slot], state: TracedState) -> tuple[Parts, Parts]:
        """What they hold now, and what they held."""
        new = Parts([_content(slot) for slot in slots], state.seen.__contains__)
        shared = set(map(id, new.atoms.values()))
        return new, Parts([slot.value for slot in slots], shared.__contains__, state.copies)

    def _culprit(self, state: TracedState, lasting: set[int]) -> str:
        for slot in self.slots:
            atoms = self._taken_apart([slot], state)[0].atoms.values()
            if not all(id(atom) in lasting or is_lasting(atom) for atom in atoms):
                return slot.name
        pairs = ((slot, *self._taken_apart([slot], state)) for slot in self.carried)
        return next((s for s, new, old in pairs if new.form != old.form), self.carried[0]).name

    def _recipe(self, leaf: Any, memory: Memory, places: dict[int, int]) -> Any:
        if type(leaf) is FollowedNumber:
            self.tensors.append(leaf.tensor)
            return _Result(type(leaf.number), False)
        if not isinstance(leaf, Tensor):
            return leaf
        if (source := memory.source(leaf)) is None:
            self.tensors.append(leaf)
            return _Result(None, leaf.requires_grad)
        layout = leaf.shape, leaf.stride(), leaf.storage_offset() - source.storage_offset()
        place = places.get(id(source), source)
        return _View(place, None if leaf is source else layout, not leaf.requires_grad)


class _Spent(torch.autograd.Function):
    """A copy that needs gradients and whose history is gone, as after a backward pass."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise RuntimeError(
            "This tensor is left from a step that has had its backward pass. To differentiate it "
            "again, give SVI compile=False and the ELBO retain_graph=True."
        )


def _is_assigned(slot: Slot) -> bool:
    return slot.users and slot.read in WRITERS and slot.changed()


def _content(slot: Slot) -> Any:
    return slot.holder.get(slot.key, MISSING) if slot.read is dict.get else slot.now()
