"""Families of models whose posteriors are known exactly or by quadrature, in NumPy and SciPy.

A family takes a generator, a scale between 1e-6 and 1e6, and the function that makes its tensors.
The exact posterior is that of the data as they are after rounding to the tensors' dtype.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats

Moments = tuple[Any, Any]


class Case(NamedTuple):
    """A model, its arguments, and the exact mean and sd of some of its sites."""

    model: Callable[..., None]
    args: tuple[torch.Tensor, ...]
    exact: dict[str, Moments]


def wide(tensor: torch.Tensor) -> np.ndarray:
    return tensor.double().numpy()


def moments(weights: np.ndarray, values: np.ndarray) -> Moments:
    mean = (weights * values).sum()
    return mean, np.sqrt((weights * (values - mean) ** 2).sum())


def quadrature(log_density: Callable[..., np.ndarray], *bounds: tuple[float, float], size: int):
    """Weights and a grid for each axis, narrowed twice to where the density is of any account."""
    for _ in range(3):
        axes = [np.linspace(low, high, size) for low, high in bounds]
        grids = np.meshgrid(*axes, indexing="ij")
        values = log_density(*grids)
        inside = np.nonzero(values > values.max() - 30)
        bounds = [
            (axis[max(found.min() - 2, 0)], axis[min(found.max() + 2, size - 1)])
            for axis, found in zip(axes, inside, strict=True)
        ]
    return special.softmax(values), *grids


def observe(law: dist.Distribution, y: torch.Tensor) -> None:
    with pyro.plate("rows", len(y)):
        pyro.sample("y", law, obs=y)


def normal_mean(rng, scale, tensor) -> Case:
    offset, rows = 10 ** rng.uniform(0, 3), int(10 ** rng.uniform(0.5, 3.5))
    y, prior = tensor(scale * rng.normal(offset, 1, rows)), 3 * scale * offset

    def model(y):
        observe(dist.Normal(pyro.sample("mean", dist.Normal(0.0, prior)), scale), y)

    precision = rows / scale**2 + prior**-2
    return Case(model, (y,), {"mean": (wide(y).sum() / scale**2 / precision, precision**-0.5)})


def poisson_rate(rng, scale, tensor) -> Case:
    exposure, rows = max(1.0, 0.05 / scale), rng.integers(5, 300)
    y = tensor(rng.poisson(scale * exposure, rows))

    def model(y):
        observe(dist.Poisson(exposure * pyro.sample("rate", dist.Gamma(1.5, 0.1 / scale))), y)

    exact = stats.gamma(1.5 + wide(y).sum(), scale=1 / (0.1 / scale + rows * exposure))
    return Case(model, (y,), {"rate": (exact.mean(), exact.std())})


def rare_event(rng, scale, tensor) -> Case:
    trials = float(np.float32(round(1e6 * scale**0.6) + 50))
    events = tensor(float(rng.integers(0, 50)))

    def model(events):
        chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
        pyro.sample("events", dist.Binomial(trials, chance), obs=events)

    exact = stats.beta(1 + float(events), 1 + trials - float(events))
    return Case(model, (events,), {"chance": (exact.mean(), exact.std())})


def meta_analysis(rng, scale, tensor) -> Case:
    count, between = rng.integers(6, 25), 10 ** rng.uniform(-1, 0.5)
    errors = tensor(scale * rng.uniform(0.5, 1.5, count))
    y = tensor(rng.normal(scale, np.hypot(wide(errors), between * scale)))

    def model(y, errors):
        mean = pyro.sample("mean", dist.Normal(0.0, 5 * scale))
        spread = pyro.sample("spread", dist.HalfNormal(3 * scale))
        with pyro.plate("studies", len(y)):
            effect = pyro.sample("effect", dist.Normal(mean, spread))
            pyro.sample("y", dist.Normal(effect, errors), obs=y)

    def density(mean, spread):
        terms = stats.norm.logpdf(
            wide(y), mean[..., None], np.hypot(wide(errors), spread[..., None])
        )
        return terms.sum(-1) - (mean / (5 * scale)) ** 2 / 2 - (spread / (3 * scale)) ** 2 / 2

    weights, mean, spread = quadrature(
        density, (-20 * scale, 20 * scale), (0, 20 * scale), size=300
    )
    return Case(
        model, (y, errors), {"mean": moments(weights, mean), "spread": moments(weights, spread)}
    )


def frequency(rng, scale, tensor) -> Case:
    rows, span = rng.integers(30, 200), rng.uniform(20, 200)
    t = tensor(np.sort(rng.uniform(0, span / scale, rows)))
    y = tensor(np.sin(rng.uniform(0.2, 4.8) * scale * wide(t)) + rng.normal(0, 0.4, rows))

    def model(t, y):
        observe(dist.Normal((pyro.sample("rate", dist.Uniform(0.0, 5 * scale)) * t).sin(), 0.4), y)

    def density(rate):
        return -((wide(y) - np.sin(rate[:, None] * wide(t))) ** 2).sum(-1) / 0.32

    weights, rate = quadrature(density, (0, 5 * scale), size=20_000)
    return Case(model, (t, y), {"rate": moments(weights, rate)})


def two_roots(rng, scale, tensor) -> Case:
    """A parabola meets the data twice, at roots of unequal weight."""
    vertex, centre = scale * rng.uniform(2, 4), scale * rng.uniform(-1, 7)
    y = tensor(rng.normal(rng.uniform(1, 9), 0.5, rng.integers(2, 12)))

    def model(y):
        x = pyro.sample("x", dist.Normal(centre, 3 * scale))
        observe(dist.Normal(((x - vertex) / scale) ** 2, 0.5), y)

    def density(x):
        terms = stats.norm.logpdf(wide(y), ((x[:, None] - vertex) / scale) ** 2, 0.5)
        return terms.sum(-1) + stats.norm.logpdf(x, centre, 3 * scale)

    weights, x = quadrature(density, (-10 * scale, 15 * scale), size=20_000)
    return Case(model, (y,), {"x": moments(weights, x)})


def logistic(rng, scale, tensor) -> Case:
    """With few rows, the classes may be separable."""
    rows = int(10 ** rng.uniform(1, 2.5))
    x = tensor(scale * rng.normal(1, 1, rows))
    y = tensor(rng.random(rows) < special.expit(rng.uniform(1, 5) * (wide(x) / scale - 1)))

    def model(x, y):
        level = pyro.sample("level", dist.Normal(0.0, 5.0))
        slope = pyro.sample("slope", dist.Normal(0.0, 5 / scale))
        observe(dist.Bernoulli(torch.sigmoid(level + slope * x)), y)

    def density(level, slope):
        logits = (level[..., None] + slope[..., None] * wide(x)) * (2 * wide(y) - 1)
        return special.log_expit(logits).sum(-1) - (level**2 + (slope * scale) ** 2) / 50

    weights, level, slope = quadrature(density, (-35, 35), (-35 / scale, 35 / scale), size=200)
    return Case(model, (x, y), {"level": moments(weights, level), "slope": moments(weights, slope)})


def regression(rng, scale, tensor) -> Case:
    """Uncentred columns of unlike sizes, and an unknown noise, under the conjugate prior."""
    rows, columns = rng.integers(15, 500), rng.integers(1, 6)
    sizes = np.array([1.0, *10 ** rng.uniform(-2, 2, columns)])
    raw = rng.normal(10 ** rng.uniform(-1, 2.3), 1, (rows, columns))
    x = tensor(np.column_stack([np.ones(rows), raw]) * sizes)
    y = tensor(scale * (wide(x) @ (rng.normal(size=columns + 1) / sizes) + rng.normal(size=rows)))
    prior = tensor(100 / sizes)

    def model(x, y):
        noise = pyro.sample("variance", dist.InverseGamma(3.0, 2 * scale**2)).sqrt()
        weights = pyro.sample("weights", dist.Normal(0.0, noise * prior).to_event(1))
        observe(dist.Normal(x @ weights, noise), y)

    design = np.vstack([wide(x) * wide(prior), np.eye(columns + 1)])
    solution, residual = np.linalg.lstsq(design, np.append(wide(y), np.zeros(columns + 1)))[:2]
    variance = stats.invgamma(3 + rows / 2, scale=2 * scale**2 + residual[0] / 2)
    sds = np.sqrt(variance.mean() * (np.linalg.pinv(design) ** 2).sum(1))
    weights = solution * wide(prior), sds * wide(prior)
    return Case(model, (x, y), {"weights": weights, "variance": (variance.mean(), variance.std())})


def negative_binomial(rng, scale, tensor) -> Case:
    """Some counts are not overdispersed, so that the size runs off to where its terms cancel."""
    mean, size = 100 * scale**0.33, 10 ** rng.uniform(0, 5)
    y = tensor(rng.poisson(rng.gamma(size, mean / size, rng.integers(20, 150))))

    def model(y):
        mean = pyro.sample("log_mean", dist.Normal(3.0, 4.0)).exp()
        size = pyro.sample("log_size", dist.Normal(4.0, 4.0)).exp()
        observe(dist.GammaPoisson(size, size / mean), y)

    def density(log_mean, log_size):
        mean, size, counts = np.exp(log_mean[..., None]), np.exp(log_size[..., None]), wide(y)
        rising = -special.betaln(size, counts + 1) - np.log(size + counts)
        terms = rising - size * np.log1p(mean / size) - counts * np.log1p(size / mean)
        return terms.sum(-1) - ((log_mean - 3) ** 2 + (log_size - 4) ** 2) / 32

    centre = np.log(wide(y).mean())
    weights, *grids = quadrature(density, (centre - 2, centre + 2), (-6, 26), size=200)
    names = "log_mean", "log_size"
    return Case(model, (y,), {n: moments(weights, g) for n, g in zip(names, grids, strict=True)})


def shares(rng, scale, tensor) -> Case:
    kinds, total = rng.integers(3, 8), int(10_000 * scale**0.5) + 10
    prior = float(rng.choice([0.1, 0.5, 1.0]))
    counts = tensor(rng.multinomial(total, rng.dirichlet(np.full(kinds, 0.5))))

    def model(counts):
        shares = pyro.sample("shares", dist.Dirichlet(torch.full_like(counts, prior)))
        pyro.sample("counts", dist.Multinomial(total, shares), obs=counts)

    exact = stats.dirichlet(prior + wide(counts))
    return Case(model, (counts,), {"shares": (exact.mean(), np.sqrt(exact.var()))})


def outliers(rng, scale, tensor) -> Case:
    """Under heavy tails, each cluster of a few points can be a mode."""
    sizes, gap = rng.integers(2, 6, 2), rng.uniform(4, 40)
    y = tensor(scale * rng.normal(np.repeat([5.0, 5 + gap], sizes), 1))

    def model(y):
        observe(dist.StudentT(2.0, pyro.sample("centre", dist.Normal(0.0, 50 * scale)), scale), y)

    def density(centre):
        terms = stats.t.logpdf(wide(y), 2, centre[:, None], scale)
        return terms.sum(-1) + stats.norm.logpdf(centre, 0, 50 * scale)

    weights, centre = quadrature(density, (-200 * scale, 200 * scale), size=20_000)
    return Case(model, (y,), {"centre": moments(weights, centre)})


def ordered_mixture(rng, scale, tensor) -> Case:
    """Two components for three clusters: either pair may be merged."""
    centres, rows = np.cumsum(rng.uniform(4, 9, 3)), rng.integers(30, 120)
    y = tensor(scale * rng.normal(rng.choice(centres, rows, p=rng.dirichlet([5, 5, 5])), 1))

    def model(y):
        low = pyro.sample("low", dist.Normal(0.0, 20 * scale))
        gap = pyro.sample("gap", dist.HalfNormal(20 * scale))
        parts = dist.Normal(torch.stack([low, low + gap]), 1.5 * scale)
        observe(dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), parts), y)

    def density(low, gap):
        terms = (-(((wide(y) - m[..., None]) / scale) ** 2) / 4.5 for m in (low, low + gap))
        return np.logaddexp(*terms).sum(-1) - (low**2 + gap**2) / (800 * scale**2)

    weights, low, gap = quadrature(density, (0, 30 * scale), (0, 30 * scale), size=250)
    return Case(model, (y,), {"low": moments(weights, low), "gap": moments(weights, gap)})


def gaussian_process(rng, scale, tensor) -> Case:
    """A smooth kernel with little jitter, whose Cholesky factor float32 may get wrong."""
    rows, jitter = rng.integers(15, 35), 10 ** rng.uniform(-6, -2)
    x = tensor(np.sort(rng.uniform(0, 10, rows)))
    squares, identity = (wide(x)[:, None] - wide(x)) ** 2, np.eye(rows)
    root = np.linalg.cholesky(np.exp(-squares / 8) + jitter * identity)
    y = tensor(scale * root @ rng.normal(size=rows))

    def model(x, y):
        length = pyro.sample("log_length", dist.Normal(0.5, 1.0)).exp()
        size = pyro.sample("size", dist.LogNormal(float(np.log(scale)), 0.5))
        kernel = (-(((x[:, None] - x) / length) ** 2) / 2).exp() + jitter * torch.eye(len(x))
        pyro.sample("y", dist.MultivariateNormal(0 * y, size**2 * kernel), obs=y)

    def density(log_length, log_size):
        kernels = np.exp(-squares / 2 / np.exp(2 * log_length[:, :1, None])) + jitter * identity
        energy = np.linalg.solve(kernels, wide(y)[:, None])[..., 0] @ wide(y)
        terms = np.linalg.slogdet(kernels)[1][:, None] + energy[:, None] / np.exp(2 * log_size)
        prior = (log_length - 0.5) ** 2 + 4 * (log_size - np.log(scale)) ** 2
        return -(terms + prior) / 2 - rows * log_size

    bounds = (-3, 3), (np.log(scale) - 4, np.log(scale) + 4)
    weights, log_length, log_size = quadrature(density, *bounds, size=200)
    exact = {"log_length": moments(weights, log_length), "size": moments(weights, np.exp(log_size))}
    return Case(model, (x, y), exact)


def censored_lifetimes(rng, scale, tensor) -> Case:
    lifetimes, end = (
        rng.exponential(scale, rng.integers(10, 400)),
        scale * 10 ** rng.uniform(-2, 0.5),
    )
    time, seen = tensor(np.minimum(lifetimes, end)), torch.tensor(lifetimes < end)

    def model(time, seen):
        rate = pyro.sample("rate", dist.Gamma(1.0, 0.1 * scale))
        with pyro.plate("rows", len(time)):
            pyro.sample("time", dist.Exponential(rate).mask(seen), obs=time)
            pyro.factor("survived", torch.where(seen, 0.0, -rate * time))

    exact = stats.gamma(1 + int(seen.sum()), scale=1 / (0.1 * scale + wide(time).sum()))
    return Case(model, (time, seen), {"rate": (exact.mean(), exact.std())})


TUNING = (normal_mean, poisson_rate, rare_event, meta_analysis, frequency, two_roots, logistic)
"""The families on which thresholds may be set."""
HELD_OUT = (
    *(regression, negative_binomial, shares, outliers),
    *(ordered_mixture, gaussian_process, censored_lifetimes),
)


def case_of(family: Callable[..., Case], seed: int, dtype: torch.dtype) -> Case:
    """Eight seeds in a row run through the scales from 1e-6 to 1e6."""
    rng = np.random.default_rng([seed, dtype.itemsize, *family.__name__.encode()])
    scale = float(np.logspace(-6, 6, 8)[seed % 8])
    return family(rng, scale, lambda values: torch.tensor(values, dtype=dtype))
