"""``fit`` on centred hierarchical models, beside NumPyro's NUTS on the better of two forms.

Run ``python -m benchmarks.hierarchical``, or name some of the models. Needs NumPyro.
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as ndist
import pyro
import pyro.distributions as dist
import torch
from arviz_stats.base import array_stats
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam

import pyro_devguide as dg
from benchmarks.timing import Figure, report
from pyro_devguide.thresholds import THRESHOLDS

LEAST_ESS = THRESHOLDS.effective_draws
WARM_UP, DRAWS = 1000, (500, 1000, 2000, 4000, 8000, 16_000)


class Library(NamedTuple):
    """What a model needs, so that one text serves Pyro and NumPyro."""

    sample: Callable[..., Any]
    plate: Callable[..., Any]
    dist: Any
    exp: Callable[..., Any]


PYRO = Library(pyro.sample, pyro.plate, dist, torch.exp)
NUMPYRO = Library(numpyro.sample, numpyro.plate, ndist, jnp.exp)


def meta_analysis(lib, error, y):
    mean = lib.sample("mean", lib.dist.Normal(0.0, 5.0))
    spread = lib.sample("spread", lib.dist.HalfCauchy(1.0))
    with lib.plate("studies", len(y)):
        effect = lib.sample("effect", lib.dist.Normal(mean, spread))
        lib.sample("y", lib.dist.Normal(effect, error), obs=y)


def meta_analysis_data(rng):
    error = rng.uniform(0.3, 1.5, 20)
    return {"error": error, "y": rng.normal(rng.normal(1.0, 0.3, 20), error)}


def varying_slopes(lib, group, x, y):
    mean_level = lib.sample("mean_level", lib.dist.Normal(0.0, 5.0))
    mean_slope = lib.sample("mean_slope", lib.dist.Normal(0.0, 5.0))
    level_sd = lib.sample("level_sd", lib.dist.HalfNormal(2.0))
    slope_sd = lib.sample("slope_sd", lib.dist.HalfNormal(2.0))
    noise = lib.sample("noise", lib.dist.HalfNormal(2.0))
    with lib.plate("groups", 60):
        level = lib.sample("level", lib.dist.Normal(mean_level, level_sd))
        slope = lib.sample("slope", lib.dist.Normal(mean_slope, slope_sd))
    with lib.plate("rows", len(y)):
        lib.sample("y", lib.dist.Normal(level[group] + slope[group] * x, noise), obs=y)


def varying_slopes_data(rng):
    group, x = rng.choice(60, 1500, p=rng.dirichlet(np.ones(60))), rng.normal(size=1500)
    level, slope = rng.normal(1.0, 1.0, 60), rng.normal(0.5, 0.1, 60)
    return {"group": group, "x": x, "y": rng.normal(level[group] + slope[group] * x, 1.0)}


def crossed_counts(lib, site, year, y):
    mean = lib.sample("mean", lib.dist.Normal(0.0, 5.0))
    site_sd = lib.sample("site_sd", lib.dist.HalfNormal(2.0))
    year_sd = lib.sample("year_sd", lib.dist.HalfNormal(2.0))
    with lib.plate("sites", 100):
        by_site = lib.sample("by_site", lib.dist.Normal(0.0, site_sd))
    with lib.plate("years", 10):
        by_year = lib.sample("by_year", lib.dist.Normal(0.0, year_sd))
    with lib.plate("rows", len(y)):
        lib.sample("y", lib.dist.Poisson(lib.exp(mean + by_site[site] + by_year[year])), obs=y)


def crossed_counts_data(rng):
    site, year = np.divmod(np.arange(1000), 10)
    rate = np.exp(1.5 + rng.normal(0.0, 1.0, 100)[site] + rng.normal(0.0, 0.1, 10)[year])
    return {"site": site, "year": year, "y": rng.poisson(rate).astype(float)}


def item_response(lib, y):
    mean = lib.sample("mean", lib.dist.Normal(0.0, 5.0))
    difficulty_sd = lib.sample("difficulty_sd", lib.dist.HalfNormal(2.0))
    sharpness_sd = lib.sample("sharpness_sd", lib.dist.HalfNormal(0.5))
    ability_sd = lib.sample("ability_sd", lib.dist.HalfNormal(2.0))
    items, people = lib.plate("items", len(y), dim=-2), lib.plate("people", y.shape[1], dim=-1)
    with items:
        difficulty = lib.sample("difficulty", lib.dist.Normal(mean, difficulty_sd))
        sharpness = lib.sample("sharpness", lib.dist.Normal(0.0, sharpness_sd))
    with people:
        ability = lib.sample("ability", lib.dist.Normal(0.0, ability_sd))
    with items, people:
        logits = lib.exp(sharpness) * (ability - difficulty)
        lib.sample("y", lib.dist.Bernoulli(logits=logits), obs=y)


def item_response_data(rng):
    gap = rng.normal(0.0, 1.0, 150) - rng.normal(0.0, 1.0, (20, 1))
    logits = rng.lognormal(0.0, 0.2, (20, 1)) * gap
    return {"y": (rng.logistic(size=logits.shape) < logits).astype(float)}


def nested_trials(lib, region, x, y):
    mean = lib.sample("mean", lib.dist.Normal(0.0, 5.0))
    slope = lib.sample("slope", lib.dist.Normal(0.0, 5.0))
    region_sd = lib.sample("region_sd", lib.dist.HalfNormal(1.0))
    clinic_sd = lib.sample("clinic_sd", lib.dist.HalfNormal(1.0))
    with lib.plate("regions", 8):
        by_region = lib.sample("by_region", lib.dist.Normal(mean, region_sd))
    with lib.plate("clinics", len(y)):
        by_clinic = lib.sample("by_clinic", lib.dist.Normal(by_region[region], clinic_sd))
        lib.sample("y", lib.dist.Binomial(30, logits=by_clinic + slope * x), obs=y)


def nested_trials_data(rng):
    region, x = np.arange(120) % 8, rng.normal(size=120)
    logits = rng.normal(rng.normal(-1.0, 0.7, 8)[region], 0.15) + 0.5 * x
    return {"region": region, "x": x, "y": rng.binomial(30, 1 / (1 + np.exp(-logits))) * 1.0}


MODELS = {
    "meta_analysis": (meta_analysis, meta_analysis_data, ["effect"]),
    "varying_slopes": (varying_slopes, varying_slopes_data, ["level", "slope"]),
    "crossed_counts": (crossed_counts, crossed_counts_data, ["by_site", "by_year"]),
    "item_response": (item_response, item_response_data, ["difficulty", "sharpness", "ability"]),
    "nested_trials": (nested_trials, nested_trials_data, ["by_region", "by_clinic"]),
}


def least_ess(draws: list[np.ndarray]) -> float:
    """Of bulk and tail, over arrays of shape ``(chains, draws, ...)``."""
    columns = np.concatenate([each.reshape(*each.shape[:2], -1) for each in draws], -1)
    methods = {"method": "bulk"}, {"method": "tail", "prob": 0.05}
    return float(min(array_stats.ess(columns, 0, 1, **each).min() for each in methods))


def ours(model: Callable[..., None], data: dict[str, np.ndarray]) -> tuple[float, float]:
    """The seconds that ``fit`` takes with an empty cache, and the least ESS of its chains."""
    tensors = {name: torch.tensor(value) for name, value in data.items()}
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        start = time.perf_counter()
        result = dg.fit(model, PYRO, kwargs=tensors)
        spent = time.perf_counter() - start
    if result.method != "mcmc":  # The guide passed its checks, and its draws are independent.
        return spent, math.inf * result.reliable
    posterior = result.to_datatree(predictive=False)["posterior"]
    return spent, least_ess([each.values for each in posterior.data_vars.values()])


def nuts(model: Callable[..., None], data: dict[str, np.ndarray], draws: int) -> tuple[float, dict]:
    """One chain: on one core that is the soonest way to an ESS, with one warm-up to pay for."""
    jax.clear_caches()
    start = time.perf_counter()
    sampler = MCMC(
        NUTS(lambda **arrays: model(NUMPYRO, **arrays)),
        num_warmup=WARM_UP,
        num_samples=draws,
        progress_bar=False,
    )
    sampler.run(jax.random.key(0), **{name: jnp.asarray(value) for name, value in data.items()})
    found = jax.block_until_ready(sampler.get_samples(group_by_chain=True))
    return time.perf_counter() - start, found


def theirs(model: Callable[..., None], data: dict[str, np.ndarray]) -> float:
    """The seconds of the shortest run that has enough ESS, divergences or not; else infinity."""
    _, long = nuts(model, data, DRAWS[-1])
    own = [np.asarray(each) for name, each in long.items() if not name.endswith("_decentered")]
    enough = (n for n in DRAWS if least_ess([each[:, :n] for each in own]) >= LEAST_ESS)
    return nuts(model, data, draws)[0] if (draws := next(enough, 0)) else math.inf


def simulated(simulate: Callable[..., dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    data = simulate(np.random.default_rng(0))
    return {k: v.astype(np.float32) if v.dtype.kind == "f" else v for k, v in data.items()}


def figures(names: list[str]) -> Iterator[Figure]:
    # Neither is charged for its lazy imports.
    ours(meta_analysis, simulated(meta_analysis_data))
    nuts(meta_analysis, simulated(meta_analysis_data), 10)
    for name in names:
        model, simulate, effects = MODELS[name]
        data = simulated(simulate)
        noncentred = numpyro.handlers.reparam(model, {each: LocScaleReparam(0) for each in effects})
        spent, ess = ours(model, data)
        peers = {"centred": theirs(model, data), "non-centred": theirs(noncentred, data)}
        yield Figure(f"{name}: fit", spent, "s")
        yield Figure(f"{name}: fit's least ESS", ess, "", at_least=LEAST_ESS)
        yield from (Figure(f"{name}: NUTS, {form}", each, "s") for form, each in peers.items())
        yield Figure(f"{name}: fit / the better NUTS", spent / min(peers.values()), at_most=0.5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(MODELS))
    report(figures(parser.parse_args().names or [*MODELS]))
