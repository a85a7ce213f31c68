"""Predictions and ``loo()`` on many rows: beside their fit, as the rows grow, and in memory."""

import resource
import sys
import time
import warnings
from collections.abc import Iterator
from functools import partial

import pyro
import pyro.distributions as dist
import torch

import pyro_devguide as dg
from benchmarks.timing import Figure, report, seconds

DRAWS = 100  # Of the predictions, which hold a number for each draw and row.
GROUPS = 50


def regression(x, y=None):
    weights = pyro.sample("weights", dist.Normal(0.0, 10.0).expand([3]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ weights, 1.0), obs=y)


def linear_predictor(x, group):
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("groups", GROUPS):
        level = pyro.sample("level", dist.Normal(0.0, 0.5))
    return x @ weights + level[group]


def ordinal(x, group, y=None):
    gaps = pyro.sample("gaps", dist.LogNormal(0.0, 0.3).expand([4]).to_event(1))
    law = dist.OrderedLogistic(linear_predictor(x, group), gaps.cumsum(-1) - 2.5)
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", law, obs=y)


def counts(x, group, y=None):
    size = pyro.sample("size", dist.LogNormal(1.5, 0.5))
    law = dist.NegativeBinomial(size, logits=linear_predictor(x, group) - size.log() + 1)
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", law, obs=y)


def beside_the_fit() -> Iterator[Figure]:
    for model in (ordinal, counts):
        for rows in (10_000, 20_000):
            pyro.set_rng_seed(0)
            x, group = 0.5 * torch.randn(rows, 5), torch.randint(GROUPS, [rows])
            y, start = model(x, group), time.perf_counter()
            result = dg.fit(model, x, group, y)
            fitting, scoring = time.perf_counter() - start, seconds(result.loo)
            name = f"loo(), {model.__name__}, {rows:,} rows"
            yield Figure(name, scoring, "s")
            yield Figure(f"{name}, against its fit", scoring / fitting, at_most=1)


def times(rows: int) -> tuple[float, float]:
    x = torch.randn(rows, 3, dtype=torch.float64)
    with warnings.catch_warnings(action="ignore", category=dg.FitWarning):
        result = dg.fit(regression, x, x.sum(1) + torch.randn(rows), steps=0)  # It starts exact.
    predicting = seconds(partial(result.predictive, DRAWS, torch.randn_like(x)))
    return predicting, seconds(result.loo)


def figures() -> Iterator[Figure]:
    yield from beside_the_fit()
    few, many = times(100_000), times(1_000_000)
    for name, short, long in zip(("predictions", "loo()"), few, many, strict=True):
        yield Figure(f"{name}, a million rows", long, "s")
        yield Figure(f"{name}, against 100,000 rows", long / short, at_most=12)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    yield Figure("peak memory of the process", peak / 1e9, "GB", at_most=2)


if __name__ == "__main__":
    report(figures())
