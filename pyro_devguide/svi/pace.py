"""When to move up from eager to replayed to compiled steps.

Only counts decide, never the clock, so that a seed reproduces a run. The constants are rough
costs in microseconds; only their ratios matter.
"""

from __future__ import annotations

from typing import NamedTuple

_EAGER_OPERATOR = 10  # Stock Pyro's step, for each operator of its forward pass.
_REPLAYED_OPERATOR = 4
_WARM_COMPILE, _COLD_COMPILE, _COMPILED_OPERATOR = 3e6, 30e6, 15e3


class Pace(NamedTuple):
    eager_steps: int = 0  # Before each capture, which costs up to half as many.
    must_pay: bool = False  # Compile once replaying has cost as much as compiling would.
    never_behind: bool = False  # And only once the time saved covers a cold compile.

    def compiles(self, runs: int, recorded: int, replayed: int, compiled: int) -> bool:
        """Given the operators of an eager step, of a replay, and those to be compiled."""
        by_size = compiled * _COMPILED_OPERATOR
        pays = runs * replayed * _REPLAYED_OPERATOR >= _WARM_COMPILE + by_size
        covered = runs * recorded * _EAGER_OPERATOR >= _COLD_COMPILE + 2 * by_size
        return (pays or not self.must_pay) and (covered or not self.never_behind)


AT_ONCE = Pace()
AUTO = Pace(eager_steps=30, must_pay=True, never_behind=True)
# Eager and captured steps draw different numbers, so a run that may be resumed has no eager ones.
CAPTURED_THROUGHOUT = Pace(must_pay=True)


def next_audit(runs: int, recorded: int) -> int:
    """The run at which to check a graph against the model again: soon at first, then seldom."""
    soonest, latest = 1 + recorded // 1000, 2000 + 10 * recorded
    return runs + min(max(8 * runs, soonest), latest)
