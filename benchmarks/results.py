"""Predictions and ``loo()`` on up to a million rows: how their time grows, and their memory."""

import resource
import sys
import warnings
from collections.abc import Iterator
from functools import partial

import pyro
import pyro.distributions as dist
import torch

import pyro_devguide as dg
from benchmarks.timing import Figure, report, seconds

DRAWS = 100  # Of the predictions, which hold a number for each draw and row.


def regression(x, y=None):
    weights = pyro.sample("weights", dist.Normal(0.0, 10.0).expand([3]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ weights, 1.0), obs=y)


def times(rows: int) -> tuple[float, float]:
    x = torch.randn(rows, 3, dtype=torch.float64)
    with warnings.catch_warnings(action="ignore", category=dg.FitWarning):
        result = dg.fit(regression, x, x.sum(1) + torch.randn(rows), steps=0)  # It starts exact.
    predicting = seconds(partial(result.predictive, DRAWS, torch.randn_like(x)))
    return predicting, seconds(partial(result.loo, 1000))


def figures() -> Iterator[Figure]:
    few, many = times(100_000), times(1_000_000)
    for name, short, long in zip(("predictions", "loo()"), few, many, strict=True):
        yield Figure(f"{name}, a million rows", long, "s")
        yield Figure(f"{name}, against 100,000 rows", long / short, at_most=12)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    yield Figure("peak memory of the process", peak / 1e9, "GB", at_most=2)


if __name__ == "__main__":
    report(figures())
