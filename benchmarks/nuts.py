"""Effective draws a second of our NUTS beside Pyro's, NumPyro's, nutpie's and Stan's.

Run ``python -m benchmarks.nuts``, or name some of the models. Every process has empty caches.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyro
import torch

import pyro_devguide as dg
from benchmarks.portable_models import MODELS, PYRO, numpyro_library, pymc_library
from benchmarks.stan_programs import PROGRAMS
from benchmarks.timing import Figure, report
from pyro_devguide.mcmc.mixing import Mixing

CHAINS, DRAWS = 4, 1000  # And as many of warm-up.
PYROS_DRAWS = 150  # In one chain, since the whole would take it an hour.
TARGETS = {"pyro": 100, "numpyro": 5, "nutpie": 2, "stan": 1}


def in_pyro(
    infer, model: Callable, data: dict, chains: int = CHAINS, draws: int = DRAWS
) -> Callable:
    def run() -> list:
        pyro.set_rng_seed(0)
        mcmc = infer.MCMC(infer.NUTS(model), draws, num_chains=chains, disable_progbar=True)
        mcmc.run(PYRO, **{name: torch.tensor(value) for name, value in data.items()})
        return list(mcmc.get_samples(group_by_chain=True).values())

    torch.set_default_dtype(torch.float64)
    return run


def in_numpyro(model: Callable, data: dict) -> Callable:
    import jax
    from numpyro import enable_x64, infer

    def run() -> list:
        kernel = infer.NUTS(partial(model, numpyro_library(), **arrays))
        options = {"num_chains": CHAINS, "chain_method": "sequential", "progress_bar": False}
        mcmc = infer.MCMC(kernel, num_warmup=DRAWS, num_samples=DRAWS, **options)
        mcmc.run(jax.random.key(0))
        return list(map(np.asarray, mcmc.get_samples(group_by_chain=True).values()))

    enable_x64()
    arrays = {name: jax.numpy.asarray(value) for name, value in data.items()}
    return run


def in_nutpie(model: Callable, data: dict) -> Callable:
    import nutpie
    import pymc

    def run() -> list:
        with pymc.Model() as built:
            model(pymc_library(), **data)
        options = {"chains": CHAINS, "cores": 1, "seed": 1, "progress_bar": False}
        trace = nutpie.sample(nutpie.compile_pymc_model(built), draws=DRAWS, tune=DRAWS, **options)
        return [trace.posterior[site.name].values for site in built.free_RVs]

    return run


def in_stan(model: Callable, data: dict) -> Callable:
    """Through stanli, which spares Stan its compile step."""
    import stanli

    def run() -> list:
        built = stanli.Model(stan_code=PROGRAMS[model.__name__], data=plain)
        options = {"chains": CHAINS, "parallel_chains": 1, "seed": 1, "refresh": 0}
        return [built.sample(warmup=DRAWS, samples=DRAWS, **options).draws()]

    whole = {name: value.astype(int) for name, value in data.items() if (value % 1 == 0).all()}
    plain = {name: value.tolist() for name, value in (data | whole).items()}
    return run


SIDES = {
    "ours": partial(in_pyro, dg),
    "pyro": partial(in_pyro, pyro.infer, chains=1, draws=PYROS_DRAWS),
    "numpyro": in_numpyro,
    "nutpie": in_nutpie,
    "stan": in_stan,
}


def prepared(side: str, name: str, **options: int) -> Callable:
    model, simulate = MODELS[name]
    return SIDES[side](model, simulate(np.random.default_rng(0)), **options)


def rate(side: str, name: str) -> float:
    """The least bulk ESS for each second of CPU time, a compiler's included."""
    run, start = prepared(side, name), sum(os.times()[:4])
    draws = [np.asarray(each) for each in run()]
    spent = sum(os.times()[:4]) - start
    columns = np.concatenate([each.reshape(*each.shape[:2], -1) for each in draws], -1)
    return float(Mixing.of(columns).ess_bulk.min()) / spent


def in_a_new_process(side: str, name: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), empty)
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.nuts", name, "--side", side]
        return float(subprocess.check_output(command, env=os.environ | caches).split()[-1])


def on_two_threads(name: str) -> Figure:
    run, times = prepared("ours", name, draws=4 * DRAWS), []
    for threads in (2, 2, 1):  # The first compiles.
        torch.set_num_threads(threads)
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return Figure(f"{name}, four chains on two threads", times[2] / times[1], at_least=1.8)


def figures(names: list[str], peers: list[str]) -> Iterator[Figure]:
    ratios: dict[str, list[float]] = {peer: [] for peer in peers}
    for name in names:
        yield Figure(name, ours := in_a_new_process("ours", name), "effective draws a second")
        for peer, found in ratios.items():
            found.append(ours / in_a_new_process(peer, name))
            yield Figure(f"{name}, against {peer}", found[-1], at_least=1)
    for peer, found in ratios.items():
        yield Figure(f"median against {peer}", statistics.median(found), at_least=TARGETS[peer])
    yield on_two_threads("item_response")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--peers", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(rate(options.side, options.names[0]))
    else:
        report(figures(options.names or list(MODELS), options.peers))
