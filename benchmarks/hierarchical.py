"""``fit`` on centred hierarchical models, beside NumPyro's NUTS on the better of two forms.

Run ``python -m benchmarks.hierarchical``, or name some of the models. Needs NumPyro.
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import torch
from arviz_stats.base import array_stats
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam

import pyro_devguide as dg
from benchmarks.portable_models import HIERARCHICAL as MODELS
from benchmarks.portable_models import (
    PYRO,
    meta_analysis,
    meta_analysis_data,
    numpyro_library,
    simulated,
)
from benchmarks.timing import Figure, report
from pyro_devguide.thresholds import THRESHOLDS

LEAST_ESS = THRESHOLDS.effective_draws
WARM_UP, DRAWS = 1000, (500, 1000, 2000, 4000, 8000, 16_000)


NUMPYRO = numpyro_library()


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
