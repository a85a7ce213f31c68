"""A thousand predictive draws, beside Pyro's sequential and parallel ``Predictive``."""

import statistics
from collections.abc import Iterator
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro import infer, poutine

import pyro_devguide as dg
from benchmarks import workloads
from benchmarks.timing import Figure, median_seconds, report, seconds

DRAWS = 1000


def loop(groups: int):
    """`workloads.wide`, written so that it broadcasts, as Pyro's parallel draws need."""

    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        for g in range(groups):
            level = pyro.sample(f"level_{g}", dist.Normal(mean, spread))
            pyro.sample(
                f"y_{g}", dist.Normal(level[..., None], torch.ones(5)).to_event(1), obs=y[g]
            )

    return model, (torch.randn(groups, 5),)


def compare(name: str, model, args) -> Iterator[Figure]:
    pyro.clear_param_store()
    options = {"guide": dg.AutoNormal(model).initialize(*args), "num_samples": DRAWS}
    model = poutine.uncondition(model)
    sequential = seconds(partial(infer.Predictive(model, **options), *args))
    parallel = median_seconds(partial(infer.Predictive(model, parallel=True, **options), *args))
    first = statistics.median(
        seconds(partial(dg.Predictive(model, **options), *args)) for _ in range(5)
    )
    later = median_seconds(partial(dg.Predictive(model, **options), *args))
    yield Figure(f"{name}: a first call", first * 1e3, "ms")
    yield Figure(f"{name}: a first call, against sequential", sequential / first, at_least=30)
    yield Figure(f"{name}: a first call, against parallel", parallel / first)
    yield Figure(f"{name}: a later call, against sequential", sequential / later, at_least=30)
    yield Figure(f"{name}: a later call, against parallel", parallel / later, at_least=1)


def figures() -> Iterator[Figure]:
    yield from compare("eight schools", *workloads.eight_schools())
    yield from compare("100-group loop", *loop(100))


if __name__ == "__main__":
    report(figures())
