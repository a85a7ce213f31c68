"""Models that are written once for Pyro, NumPyro and PyMC, with simulated data."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch


class Library(NamedTuple):
    """What a model needs, so that one text serves Pyro and NumPyro."""

    sample: Callable[..., Any]
    plate: Callable[..., Any]
    dist: Any
    maths: Any


PYRO = Library(pyro.sample, pyro.plate, dist, torch)


def numpyro_library() -> Library:
    import jax.numpy
    import numpyro

    return Library(numpyro.sample, numpyro.plate, numpyro.distributions, jax.numpy)


def pymc_library() -> Library:
    """PyMC has no plates, so these only give their sites a shape."""
    import pymc

    sizes: dict[int, int] = {}

    class Plate:
        def __init__(self, name: str, size: int, dim: int = -1) -> None:
            self.size, self.dim = size, dim

        def __enter__(self) -> None:
            sizes[self.dim] = self.size

        def __exit__(self, *error: object) -> None:
            del sizes[self.dim]

    def law(kind: Any, *names: str) -> Callable:
        renamed = {"logits": "logit_p", "covariance_matrix": "cov"}
        return lambda *args, **kwargs: partial(
            kind, **dict(zip(names, args, strict=False)), **{renamed[k]: kwargs[k] for k in kwargs}
        )

    def sample(name: str, make: Callable, obs: Any = None) -> Any:
        shape = [sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0)]
        return make(name, shape=shape) if obs is None else make(name, observed=obs)

    laws = SimpleNamespace(
        Normal=law(pymc.Normal, "mu", "sigma"),
        LogNormal=law(pymc.LogNormal, "mu", "sigma"),
        HalfNormal=law(pymc.HalfNormal, "sigma"),
        HalfCauchy=law(pymc.HalfCauchy, "beta"),
        Poisson=law(pymc.Poisson, "mu"),
        Bernoulli=law(pymc.Bernoulli),
        Binomial=law(pymc.Binomial, "n"),
        MultivariateNormal=law(pymc.MvNormal, "mu"),
    )
    return Library(sample, Plate, laws, pymc.math)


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
        lib.sample(
            "y", lib.dist.Poisson(lib.maths.exp(mean + by_site[site] + by_year[year])), obs=y
        )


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
        logits = lib.maths.exp(sharpness) * (ability - difficulty)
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


def eight_schools(lib, error, y):
    """Non-centred, and so small that starting up is most of the time."""
    mean = lib.sample("mean", lib.dist.Normal(0.0, 5.0))
    spread = lib.sample("spread", lib.dist.HalfCauchy(5.0))
    with lib.plate("schools", len(y)):
        shift = lib.sample("shift", lib.dist.Normal(0.0, 1.0))
        lib.sample("y", lib.dist.Normal(mean + spread * shift, error), obs=y)


def eight_schools_data(rng):
    """Rubin (1981)."""
    error, y = [15.0, 10, 16, 11, 9, 11, 10, 18], [28.0, 8, -3, 7, -1, 1, 18, 12]
    return {"error": np.array(error), "y": np.array(y)}


def logistic(lib, x, y):
    with lib.plate("columns", x.shape[1]):
        weights = lib.sample("weights", lib.dist.Normal(0.0, 2.0))
    with lib.plate("rows", len(y)):
        lib.sample("y", lib.dist.Bernoulli(logits=weights @ x.T), obs=y)


def logistic_data(rng):
    x = rng.normal(size=(1000, 15))
    return {"x": x, "y": (rng.logistic(size=1000) < x @ rng.normal(0, 0.5, 15)) * 1.0}


def collinear(lib, x, y):
    noise = lib.sample("noise", lib.dist.HalfNormal(2.0))
    with lib.plate("columns", x.shape[1]):
        weights = lib.sample("weights", lib.dist.Normal(0.0, 10.0))
    with lib.plate("rows", len(y)):
        lib.sample("y", lib.dist.Normal(weights @ x.T, noise), obs=y)


def collinear_data(rng):
    x = 3 + rng.normal(size=(500, 1)) + rng.normal(size=(500, 8))
    return {"x": x, "y": rng.normal(x @ rng.normal(size=8))}


def sparse_process(lib, gaps, identity, y):
    """A Gaussian process whose prior shrinks most inverse length scales to nothing."""
    size = lib.sample("size", lib.dist.LogNormal(0.0, 1.0))
    noise = lib.sample("noise", lib.dist.LogNormal(-4.0, 1.0))
    shrinkage = lib.sample("shrinkage", lib.dist.HalfCauchy(0.1))
    with lib.plate("columns", gaps.shape[-1]):
        relevance = lib.sample("relevance", lib.dist.HalfCauchy(1.0))
    distances = (gaps * (shrinkage * relevance)).sum(-1)
    covariance = size * lib.maths.exp(-distances / 2) + (noise + 1e-4) * identity
    lib.sample("y", lib.dist.MultivariateNormal(0 * y, covariance_matrix=covariance), obs=y)


def sparse_process_data(rng):
    x = rng.uniform(size=(40, 30))
    y = rng.normal(np.sin(4 * x[:, 0]) + x[:, 1] ** 2, 0.1)
    return {"gaps": (x - x[:, None]) ** 2, "identity": np.eye(40), "y": (y - y.mean()) / y.std()}


HIERARCHICAL = {
    "meta_analysis": (meta_analysis, meta_analysis_data, ["effect"]),
    "varying_slopes": (varying_slopes, varying_slopes_data, ["level", "slope"]),
    "crossed_counts": (crossed_counts, crossed_counts_data, ["by_site", "by_year"]),
    "item_response": (item_response, item_response_data, ["difficulty", "sharpness", "ability"]),
    "nested_trials": (nested_trials, nested_trials_data, ["by_region", "by_clinic"]),
}
MODELS = {name: each[:2] for name, each in HIERARCHICAL.items()} | {
    "eight_schools": (eight_schools, eight_schools_data),
    "logistic": (logistic, logistic_data),
    "collinear": (collinear, collinear_data),
    "sparse_process": (sparse_process, sparse_process_data),
}


def simulated(simulate: Callable[..., dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    data = simulate(np.random.default_rng(0))
    return {k: v.astype(np.float32) if v.dtype.kind == "f" else v for k, v in data.items()}
