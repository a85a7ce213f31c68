"""Whether ``reliable`` can be believed: ``python -m benchmarks.reliable [family ...]``.

Each case is fitted with default options. Its error is the largest, over its values, of the gap
between the mean or the sd of 8,000 draws and the exact one, in exact sds.
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyro
import torch

import pyro_devguide as dg
from benchmarks.known_posteriors import HELD_OUT, TUNING, Case, case_of

LARGEST_ERROR = 0.3
MOST_FALSE_ALARMS = 0.05


class Outcome(NamedTuple):
    error: float
    problems: tuple[str, ...]
    promoted: bool
    sampled: bool

    @property
    def is_right(self) -> bool:
        return self.error <= LARGEST_ERROR


def outcome_of(case: Case, seed: int) -> Outcome:
    pyro.clear_param_store()
    with warnings.catch_warnings(action="ignore", category=dg.FitWarning):
        result = dg.fit(case.model, *case.args, seed=seed)
        draws = result.draws(8000, sites=list(case.exact))
    errors = []
    for name, (mean, sd) in case.exact.items():
        values = draws[name].double().numpy()
        errors += [np.abs(values.mean(0) - mean) / sd, np.abs(values.std(0) - sd) / sd]
    error = float(np.nan_to_num(np.hstack(errors), nan=np.inf).max())
    promoted = result.density_dtype != case.args[0].dtype
    return Outcome(error, result.problems, promoted, result.method == "mcmc")


def row(name: str, outcomes: Sequence[Outcome]) -> str:
    passed = [each.error for each in outcomes if not each.problems]
    cells = [
        len(outcomes),
        sum(each.promoted for each in outcomes),
        sum(each.sampled for each in outcomes),
        sum(bool(each.problems) and each.is_right for each in outcomes),
        sum(bool(each.problems) and not each.is_right for each in outcomes),
        sum(error > LARGEST_ERROR for error in passed),
        f"{max(passed, default=0):.2f}",
    ]
    return f"| {' | '.join(map(str, [name, *cells]))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 8), metavar=("FIRST", "END"))
    options, met = parser.parse_args(), True
    print("| Family | Fits | Promoted | Sampled | Right, flagged | Wrong, flagged |", end=" ")
    print("Wrong, reliable | Worst reliable error |\n" + "|---" * 8 + "|")
    start, notes = time.perf_counter(), []
    for half, families in (("tuning half", TUNING), ("held-out half", HELD_OUT)):
        everything: list[Outcome] = []
        for family in families:
            if options.families and family.__name__ not in options.families:
                continue
            outcomes = []
            for seed in range(*options.seeds):
                for dtype in (torch.float32, torch.float64):
                    outcomes.append(found := outcome_of(case_of(family, seed, dtype), seed))
                    if found.problems or not found.is_right:
                        label = f"{family.__name__} {seed} {dtype}: off by {found.error:.2f}."
                        notes.append(" ".join([label, *found.problems]))
            print(row(family.__name__, outcomes), flush=True)
            everything += outcomes
        print(row(f"**{half}**", everything))
        alarms = [bool(each.problems) for each in everything if each.is_right]
        met &= all(each.is_right or each.problems for each in everything)
        met &= sum(alarms) <= MOST_FALSE_ALARMS * len(alarms)
    print("", *notes, f"{time.perf_counter() - start:.0f} s", sep="\n")
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
