"""``fit`` beside stock Pyro and NumPyro: time to an accurate posterior, and time per step.

Run ``python -m benchmarks.fit``, or name one of ``accuracy step``. Needs NumPyro.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import numpyro
import numpyro.distributions as ndist
import pandas as pd
import pyro
import torch
from numpyro import infer as ninfer
from numpyro.infer.reparam import LocScaleReparam
from pyro.infer import autoguide

import pyro_devguide as dg
from benchmarks import contestant, workloads
from benchmarks.timing import Figure, report, seconds
from examples import eight_schools, nile, penguins

DATA = Path(eight_schools.__file__).parent / "data"
RATES = (0.01, 0.1)
PYRO_SECONDS = 6.0
NUMPYRO_STEPS = (3_000, 30_000)

Draws = dict[str, np.ndarray]


class Example(NamedTuple):
    name: str
    model: Callable[..., None]
    twin: Callable[..., None]
    """The same model in NumPyro, with any loop vectorised."""
    data: dict[str, Any]
    limits: tuple[float, float]
    """The largest error allowed in a mean, in sds, and in a log sd."""

    def tensors(self) -> dict[str, Any]:
        return {k: v if isinstance(v, int) else torch.tensor(v) for k, v in self.data.items()}


def schools_twin(y: Any, sigma: Any) -> None:
    mu = numpyro.sample("mu", ndist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", ndist.HalfCauchy(5.0))
    with numpyro.plate("schools", len(y)):
        effect = numpyro.sample("effect", ndist.Normal(mu, tau))
        numpyro.sample("y", ndist.Normal(effect, sigma), obs=y)


def penguins_twin(sizes: Any, species: Any, n_species: int, mass: Any) -> None:
    intercept = numpyro.sample(
        "intercept", ndist.Normal(4000.0, 1000.0).expand([n_species]).to_event()
    )
    slope = numpyro.sample("slope", ndist.Normal(0.0, 200.0).expand([3]).to_event())
    noise = numpyro.sample("noise", ndist.HalfNormal(1000.0))
    mean = intercept[species] + (sizes - sizes.mean(0)) @ slope
    with numpyro.plate("penguins", len(mass)):
        numpyro.sample("mass", ndist.Normal(mean, noise), obs=mass)


def nile_twin(volume: Any, drift: float = 40.0) -> None:
    noise = numpyro.sample("noise", ndist.LogNormal(5.0, 1.0))
    vague = ndist.Normal(1000.0, 300.0).expand([len(volume)]).to_event()
    level = numpyro.sample("level", vague.mask(False))  # Only a place to start from.
    numpyro.factor("first", ndist.Normal(1000.0, 300.0).log_prob(level[0]))
    numpyro.factor("walk", ndist.Normal(level[:-1], drift).log_prob(level[1:]).sum())
    numpyro.sample("volume", ndist.Normal(level, noise).to_event(), obs=volume)


def examples() -> list[Example]:
    schools, flows = (pd.read_csv(DATA / f"{name}.csv") for name in ("eight_schools", "nile"))
    birds = pd.read_csv(DATA / "penguins.csv").dropna(subset="body_mass_g")
    sizes = birds[["bill_length_mm", "bill_depth_mm", "flipper_length_mm"]]
    effects = {key: schools[key].to_numpy(np.float32) for key in ("y", "sigma")}
    masses = {
        "sizes": sizes.to_numpy(np.float32),
        "species": pd.factorize(birds["species"])[0],
        "n_species": 3,
        "mass": birds["body_mass_g"].to_numpy(np.float32),
    }
    volumes = {"volume": flows["volume"].to_numpy(np.float32)}
    return [
        Example("eight schools", eight_schools.model, schools_twin, effects, (0.1, 0.2)),
        Example("penguins", penguins.regression, penguins_twin, masses, (0.1, 0.2)),
        Example("Nile", nile.local_level, nile_twin, volumes, (0.1, 0.2)),
    ]


def reference(example: Example) -> Draws:
    model = numpyro.handlers.reparam(example.twin, {"effect": LocScaleReparam(0)})
    kernel = ninfer.NUTS(model, target_accept_prob=0.9, init_strategy=ninfer.init_to_median)
    sampler = ninfer.MCMC(kernel, num_warmup=1000, num_samples=10_000, progress_bar=False)
    sampler.run(jax.random.key(0), **example.data)
    found = sampler.get_samples().items()
    return {name: np.asarray(draws) for name, draws in found if name != "effect_decentered"}


def error(draws: Draws, exact: Draws, limits: tuple[float, float]) -> float:
    """The worst error as a multiple of its limit: at most 1 is accurate."""
    worst = []
    for name, theirs in exact.items():
        indexed = (f"{name}_{i}" for i in range(theirs[0].size))
        ours = draws[name] if name in draws else np.stack([draws[key] for key in indexed], -1)
        ours = np.asarray(ours).reshape(-1, *theirs.shape[1:])
        worst.append(np.abs((ours.mean(0) - theirs.mean(0)) / theirs.std(0)).max() / limits[0])
        worst.append(np.abs(np.log(ours.std(0) / theirs.std(0))).max() / limits[1])
    return float(np.nan_to_num(worst, nan=np.inf).max())


def ours(example: Example) -> Iterator[tuple[float, Draws]]:
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        start = time.perf_counter()
        result = dg.fit(example.model, kwargs=example.tensors())
        spent = time.perf_counter() - start
    yield spent, {k: v.numpy() for k, v in result.draws(20_000).items()}


def stock_pyro(example: Example, rate: float) -> Iterator[tuple[float, Draws]]:
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    guide, data, spent = autoguide.AutoMultivariateNormal(example.model), example.tensors(), 0.0
    svi = pyro.infer.SVI(
        example.model, guide, pyro.optim.Adam({"lr": rate}), pyro.infer.Trace_ELBO()
    )
    while spent < PYRO_SECONDS:
        start = time.perf_counter()
        while time.perf_counter() < start + 1.0:
            svi.step(**data)
        spent += time.perf_counter() - start
        with torch.no_grad(), pyro.plate("draws", 20_000, dim=-2):
            draws = {name: value.numpy() for name, value in guide(**data).items()}
        yield spent, {name: value.reshape(20_000, -1).squeeze() for name, value in draws.items()}


def numpyro_svi(example: Example, rate: float) -> tuple[Any, Any]:
    guide = ninfer.autoguide.AutoMultivariateNormal(example.twin, init_loc_fn=ninfer.init_to_median)
    return ninfer.SVI(example.twin, guide, numpyro.optim.Adam(rate), ninfer.Trace_ELBO()), guide


def numpyro_run(example: Example, rate: float) -> Iterator[tuple[float, Draws]]:
    for steps in NUMPYRO_STEPS:
        svi, guide = numpyro_svi(example, rate)
        start = time.perf_counter()
        result = svi.run(jax.random.key(0), steps, progress_bar=False, **example.data)
        jax.block_until_ready(result.params)
        spent = time.perf_counter() - start
        yield (
            spent,
            guide.sample_posterior(jax.random.key(1), result.params, sample_shape=(20_000,)),
        )


def race(
    example: Example, exact: Draws, runs: list[Iterator[tuple[float, Draws]]]
) -> tuple[float, float]:
    """The soonest that any run was accurate and its error; failing that, the best that was seen."""
    seen = []
    for run in runs:
        with suppress(ValueError):  # A peer's run may diverge.
            for spent, draws in run:
                seen.append((spent, error(draws, exact, example.limits)))
                if seen[-1][1] <= 1:
                    break
    return min(seen, key=lambda each: (max(each[1], 1), each[0]), default=(0.0, np.inf))


def accuracy() -> Iterator[Figure]:
    for example in examples():
        exact = reference(example)
        dg.fit(example.model, kwargs=example.tensors(), steps=1)  # Torch's lazy imports.
        contenders = {
            "fit": [ours(example)],
            "stock Pyro": [stock_pyro(example, rate) for rate in RATES],
            "NumPyro": [numpyro_run(example, rate) for rate in RATES],
        }
        for name, runs in contenders.items():
            spent, worst = race(example, exact, runs)
            outcome = "accurate after" if worst <= 1 else "never accurate; nearest after"
            yield Figure(f"{example.name}, {name}: {outcome}", spent, "s")
            limit = 1 if name == "fit" else None
            yield Figure(
                f"{example.name}, {name}: worst error over its limit", worst, at_most=limit
            )


def step() -> Iterator[Figure]:
    """With a full-rank guide, at one particle and at many."""
    for name, target, counts in (("eight_schools", 3, (1, 64)), ("logistic", 1.2, (1, 16))):
        for particles in counts:
            theirs, mine = steps_in_turns(name, particles)
            times = f"{1e6 * theirs:.1f} / {1e6 * mine:.1f} µs"
            label = f"{name}, {particles} at a time: NumPyro's scan / fit ({times})"
            yield Figure(label, theirs / mine, at_least=target)


def steps_in_turns(name: str, particles: int, turn: int = 2000) -> tuple[float, float]:
    """Median seconds for a step of each. ``fit``'s include its snapshots and checks."""
    pyro.set_rng_seed(0)
    model, args = getattr(workloads, name)()
    svi, data, key = contestant.numpyro_svi(name, "AutoMultivariateNormal", args, particles)
    state = svi.init(key, *data)
    scan = jax.jit(lambda s: jax.lax.scan(lambda s, _: svi.update(s, *data), s, length=turn))
    turns, last = [], [0, 0.0]

    def take_turns(run: Any) -> None:
        if run.step >= last[0] + turn:
            mine = (time.perf_counter() - last[1]) / (run.step - last[0])
            turns.append((seconds(lambda: jax.block_until_ready(scan(state))) / turn, mine))
            last[:] = run.step, time.perf_counter()

    dg.fit(model, *args, particles=particles, steps=15 * turn, callbacks=take_turns)
    theirs, mine = (statistics.median(each) for each in zip(*turns[1:], strict=True))
    return theirs, mine


def main() -> None:
    parts = {"accuracy": accuracy, "step": step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    warnings.simplefilter("ignore", dg.FitWarning)
    report(figure for name, part in parts.items() if chosen in (None, name) for figure in part())


if __name__ == "__main__":
    main()
