"""When to move up from eager to replayed or mapped runs, and from those to compiled ones.

Only counts decide, never the clock, so that a seed reproduces a run. The constants are rough
costs in microseconds; only their ratios matter.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from pyro_devguide.capture.runtime.base import Compilation

if TYPE_CHECKING:
    from pyro_devguide.capture.batch.graph import BatchedGraph

EAGER_NODES = 3000
"""Eager steps that have made this many autograd nodes have cost about as much as a capture."""

_EAGER_OPERATOR = 10  # Stock Pyro's step, for each operator of its forward pass.
_REPLAYED_OPERATOR = 4
_EAGER_ELEMENT, _REPLAYED_ELEMENT = 2.5e-3, 1.5e-3
_MAPPED_OPERATOR = 80  # Under vmap, with its share of a backward pass.
_COMPILER, _COMPILED_OPERATOR = 1.5e5, 200
_COLD_OPERATOR = 1500
_STAKE = 5e5  # What a heavy step's compile or recaptures may cost before they have been earned.
_RISKED = 0.05  # The share of eager work that may be spent on graphs which never pay.
_FIRST_VISITS = 20_000  # By guards. Each costs about a tenth of the work behind an eager node.
_OPERATORS_WITH_GRADIENTS = 4  # For each of a batched graph's.
_LARGE_MATRIX = 1 << 17  # Elements. Under vmap, all the points share one pass over it.
_CHECKED_BYTES = 1000  # In a microsecond, by the guard on an array.
_CHEAP_AUDIT = 300  # Operators.
_COMPILED_AT_ONCE = 3  # Graphs. A run that needs more is likely to drop them soon.


def native_cost(operators: int) -> float:
    return _COMPILER + _COMPILED_OPERATOR * operators


def replaying_is_slower(runs: int, operators: int, compilation: Compilation) -> bool:
    """Whether so many replays cost as much as compiling, which then at worst doubles the cost."""
    return runs * operators * _REPLAYED_OPERATOR >= compilation.cost


def mapping_is_slower(graph: BatchedGraph, calls: float) -> bool:
    """The same for calls under vmap."""
    cost = native_cost(_OPERATORS_WITH_GRADIENTS * graph.size)
    return (
        graph.largest_matrix <= _LARGE_MATRIX
        and calls * (graph.size + 1) * _MAPPED_OPERATOR >= cost
    )


def cold_native_cost(operators: int) -> float:
    """With lowering and the trial run, which `native_cost` leaves to be paid by later runs."""
    return _COMPILER / 2 + _COLD_OPERATOR * operators


class Work(NamedTuple):
    """The size of a step: its forward operators, those of its graph, and what the latter fill."""

    recorded: int
    replayed: int
    elements: int

    @property
    def eager(self) -> float:
        return self.recorded * _EAGER_OPERATOR + self.elements * _EAGER_ELEMENT

    @property
    def is_heavy(self) -> bool:
        """Whether arithmetic outweighs Python, so that a graph gains less and costs more."""
        return self.elements * _EAGER_ELEMENT > self.recorded * _EAGER_OPERATOR

    @property
    def replay(self) -> float:
        return self.replayed * _REPLAYED_OPERATOR + self.elements * _REPLAYED_ELEMENT


class Tiering(NamedTuple):
    """A policy for when a step is captured, and when it is compiled."""

    eager_steps: int = 0  # At most, before each capture.
    patient: bool = False  # Whether a slow compiler waits until replaying has cost as much.
    never_behind: bool = False  # And until the time saved covers a cold compile.
    recaptures: int = 7  # Those that are risked before any has paid.

    def compiles_at_once(self, captures: int, work: Work, compilation: Compilation) -> bool:
        """Whether to compile with no replay first, after so many earlier ``captures``."""
        pays_soon = compilation.is_quick and not compilation.calls_native_code
        if self.never_behind and work.is_heavy:
            pays_soon &= compilation.cold_cost <= _STAKE
        return captures < _COMPILED_AT_ONCE and (pays_soon or not self.patient)

    def guards_pay(self, checked_bytes: int, recorded: int) -> bool:
        return not self.eager_steps or checked_bytes < recorded * _EAGER_OPERATOR * _CHECKED_BYTES

    def most_visits(self, eager_nodes: int) -> float:
        """How many objects guards may look at, after eager steps that made so many nodes."""
        return _FIRST_VISITS + eager_nodes if self.eager_steps else math.inf

    def compiles(self, runs: int, work: Work, compilation: Compilation) -> bool:
        """Whether compiling pays now, after so many replays."""
        if not self.never_behind:
            return replaying_is_slower(runs, work.replayed, compilation)
        saved = runs * max(work.eager - work.replay, _RISKED * work.eager)
        covered = saved >= compilation.cold_cost
        return covered and 2 * runs * work.replay >= compilation.cost


AT_ONCE = Tiering()
AUTO = Tiering(eager_steps=30, patient=True, never_behind=True, recaptures=2)
# Eager and captured steps draw different numbers, so a run that may be resumed has no eager ones.
CAPTURED_THROUGHOUT = Tiering(patient=True)


class Budget:
    """What captures may spend, in eager steps: what graphs have saved, and a little more."""

    CAPTURE, RECORDING = 25, 3

    def __init__(self, tiering: Tiering) -> None:
        self._tiering, self._spent = tiering, 0
        self._granted, self._saved = (1 + tiering.recaptures) * self.CAPTURE, 0.8

    def weigh(self, work: Work, compiled: bool) -> None:
        """Take note of a graph. If its step is heavy, less is saved and less is risked."""
        if self._tiering.never_behind and work.is_heavy:
            risked = min(self._tiering.recaptures * self.CAPTURE, _STAKE / work.eager)
            self._granted = self.CAPTURE + round(risked)
            self._saved = 0.8 if compiled else max(_RISKED, 1 - work.replay / work.eager)

    def covers(self, cost: int, steps: int, from_graphs: int) -> bool:
        earned = self._saved * from_graphs + _RISKED * (steps - from_graphs)
        return self._spent + cost <= self._granted + earned

    def spend(self, cost: int) -> None:
        self._spent += cost


def first_audit(recorded: int, reaches_outside: bool) -> int:
    """The run at which to check a graph against the model: soon, if guards may have missed much."""
    is_soon = reaches_outside or recorded < _CHEAP_AUDIT
    return 1 + recorded // 1000 if is_soon else 2 * recorded


def next_audit(runs: int, recorded: int, compiled: bool) -> int:
    """The run of the next check. They grow ever rarer."""
    # An audit takes about as long as two compiled steps for each operator that it records.
    soonest = (recorded - 100) * 2 if compiled else (recorded - 100) // 4
    latest = (2000 + 10 * recorded) * (20 if compiled else 1)
    return runs + min(max(8 * runs, soonest), latest)
