"""Turns a tape's many inputs into the few tensors that a graph takes, and keeps them current."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_devguide.capture.ir.tape import Input, Tape, Uncapturable, Value
from pyro_devguide.capture.record import noise
from pyro_devguide.capture.record.memory import span

MANY_TENSORS = 16  # More small tensors than this travel as one.
SMALL_TENSOR = 4096  # Elements.

Fetch = Callable[[Sequence[Tensor]], Tensor]  # From the arguments of a call.


class Bundle(NamedTuple):
    """Tensors that lie end to end in ``memory``. One alone is its own memory."""

    members: Sequence[Tensor]
    memory: Tensor


class Inputs:
    """The tensors that a graph takes: data, parameters and noise, with small ones pooled.

    ``tensors[i]`` holds ``values[i]`` once `load` has run.

    Tensors from outside are read live, so that changes made in place need no guard.
    """

    def __init__(
        self, tape: Tape, arguments: Sequence[Tensor], bundles: Sequence[Bundle] = ()
    ) -> None:
        self.values: list[Value] = []
        self.tensors: list[Tensor] = []
        self.pools: dict[Value, Sequence[Value]] = {}
        self.watched: list[Tensor] = []  # Each must keep its memory and `requires_grad`.
        self.fetches: list[tuple[int, Fetch]] = []
        self._gathers: list[tuple[Tensor, Callable[[Sequence[Tensor]], list[Tensor]]]] = []
        self._scatters: list[tuple[list[Tensor], tuple[Tensor, ...]]] = []
        self._fills: list[Callable[[], Any]] = []
        self._laws: dict[int, tuple] = {}  # By slot.
        self._draws: list[tuple[tuple, tuple[Tensor, int, Value]]] = []
        self._held: dict[int, tuple[tuple, Tensor]] = {}
        self._place = {id(tensor): i for i, tensor in enumerate(arguments)}

        self._sources, loose = tape.inputs, dict(tape.inputs)
        by_tensor = {id(source.tensor): value for value, source in loose.items()}
        for members, memory in bundles:
            values = [by_tensor.get(id(t)) or Value(t.shape, t.dtype, t.device) for t in members]
            self._add_pool(values, memory)
            for value in values:
                loose.pop(value, None)

        kinds: dict[Hashable, list[Value]] = defaultdict(list)
        for value in loose:
            kind = value.dtype, value.device, value.differentiable, value in tape.writes
            is_point = value.differentiable and id(loose[value].tensor) in self._place
            kinds[value if value.size > SMALL_TENSOR or is_point else kind].append(value)
        for values in kinds.values():
            if len(values) > MANY_TENSORS:
                pieces = self._add_copied(values, [loose[value] for value in values], arguments)
                if values[0] in tape.writes:
                    self._scatters.append(
                        (pieces, self.tensors[-1].split([v.size for v in values]))
                    )
            else:
                for value in values:
                    self._add_alone(value, loose[value], arguments)
        self._add_noise(tape)
        self.members = [self.pools.get(value, [value]) for value in self.values]
        self.steady = {
            slot
            for slot, members in enumerate(self.members)
            if not any(value.varies or value not in tape.inputs for value in members)
        }
        """The slots of data, as opposed to parameters, noise and arguments that vary."""
        self.noise_size = sum(self.values[slot].size for slot in self._laws)

    def live(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The inputs other than noise, found by code that autograd and vmap can follow."""

        def found(value: Value) -> Tensor:
            tensor, part = self._sources[value]
            if (place := self._place.get(id(tensor))) is not None:
                return arguments[place]
            return span(tensor if part is None else part(tensor))

        return [
            torch.cat([found(v).reshape(-1) for v in self.pools[value]])
            if value in self.pools
            else found(value)
            for value in self.values[: len(self.values) - len(self._laws)]
        ]

    def load(self, arguments: Sequence[Tensor]) -> None:
        for slot, fetch in self.fetches:
            self.tensors[slot] = fetch(arguments)
        for memory, pieces in self._gathers:
            torch.cat(pieces(arguments), out=memory)

    def reads_in_place(self, arguments: Sequence[Tensor]) -> bool:
        """Whether what was loaded follows ``arguments`` with no need to load them again."""
        given = set(map(id, arguments))
        return not self._gathers and all(id(self.tensors[i]) in given for i, _ in self.fetches)

    def store(self) -> None:
        """Pass on what a run wrote to the copies of pooled tensors."""
        for originals, copies in self._scatters:
            torch._foreach_copy_(originals, copies)

    def draw(self, anew: bool = True) -> None:
        for fill in self._fills if anew else ():
            fill()
        while self._held:
            draw, (_, values) = self._held.popitem()
            _part(*self._draws[draw][1]).copy_(values)

    def hold(self, held: noise.Held) -> None:
        """Give the next run this noise."""
        self._held = dict(held)

    def drawn(self) -> noise.Held:
        """A copy of the last run's noise."""
        return _Drawn(
            self._draws, {id(self.tensors[i]): self.tensors[i].clone() for i in self._laws}
        )

    def noise_rows(self, count: int) -> dict[int, Tensor]:
        """New noise for ``count`` runs, by slot."""
        return {slot: noise.rows(law, count, self.values[slot]) for slot, law in self._laws.items()}

    def _add(self, value: Value, tensor: Tensor) -> None:
        self.values.append(value)
        self.tensors.append(tensor)

    def _add_pool(self, members: Sequence[Value], memory: Tensor) -> None:
        pool = Value(tuple(memory.shape), memory.dtype, memory.device)
        pool.differentiable = any(value.differentiable for value in members)
        self.pools[pool] = members
        self._add(pool, memory)

    def _fetch(self, source: Input) -> Fetch | None:
        """How to find the tensor at each step; None if its memory stays put."""
        tensor, part = source
        place = self._place.get(id(tensor))
        if place is None:
            self.watched.append(tensor)
            return None if part is None else lambda arguments: span(part(tensor).detach())
        if part is not None:
            return lambda arguments: span(part(arguments[place]))
        return lambda arguments: span(arguments[place])

    def _add_alone(self, value: Value, source: Input, arguments: Sequence[Tensor]) -> None:
        if value.differentiable and span(source.tensor).numel() != source.tensor.numel():
            raise Uncapturable("a parameter has gaps in its memory")
        if fetch := self._fetch(source):
            self.fetches.append((len(self.tensors), fetch))
        self._add(value, fetch(arguments) if fetch else span(source.tensor.detach()))

    def _add_copied(
        self, values: Sequence[Value], sources: Sequence[Input], arguments: Sequence[Tensor]
    ) -> list[Tensor]:
        """Pool tensors by copying them at each step. Returns a list of them that stays current."""
        fetches = list(map(self._fetch, sources))
        moving = [(i, fetch) for i, fetch in enumerate(fetches) if fetch]
        flat = [
            (fetch(arguments) if fetch else span(source.tensor.detach())).view(-1)
            for fetch, source in zip(fetches, sources, strict=True)
        ]

        def pieces(arguments: Sequence[Tensor]) -> list[Tensor]:
            for i, fetch in moving:
                piece = fetch(arguments)
                flat[i] = piece if piece.dim() == 1 else piece.view(-1)
            return flat

        memory = torch.cat(flat)
        self._gathers.append((memory, pieces))
        self._add_pool(values, memory)
        return flat

    def _add_noise(self, tape: Tape) -> None:
        """Noise is drawn ahead of the graph, so that replayed and compiled steps agree."""
        places = {}
        for (fill, *numbers), values in noise.pooled(tape):
            memory = torch.cat([tape.noise[value].drawn.reshape(-1) for value in values])
            self._fills.append(partial(fill, memory, *numbers))
            self._laws[len(self.values)] = (fill, *numbers)
            self._add_pool(values, memory)
            start = 0
            for value in values:
                places[value] = (memory, start, value)
                start += value.size
        self._draws = [(each.law, places[value]) for value, each in tape.noise.items()]


class _Drawn(Mapping):
    """A copy of one run's noise.

    It is split into draws only on demand, since most copies are never read.
    """

    def __init__(self, draws: Sequence[tuple], copies: Mapping[int, Tensor]) -> None:
        self._draws, self._copies = draws, copies

    def __getitem__(self, draw: int) -> tuple[tuple, Tensor]:
        if draw >= len(self):
            raise KeyError(draw)
        law, (memory, start, value) = self._draws[draw]
        return law, _part(self._copies[id(memory)], start, value)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self._draws)


def _part(memory: Tensor, start: int, value: Value) -> Tensor:
    return memory.view(-1)[start : start + value.size].view(value.shape)
