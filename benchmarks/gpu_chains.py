"""Effective draws a second of our chains on a GPU, beside Pyro's NUTS there and ours on the CPU."""

import argparse
import time
from collections.abc import Iterator

import pyro
import torch

import pyro_devguide as dg
from benchmarks import placed_workloads, workloads
from benchmarks.timing import Figure, report
from pyro_devguide.mcmc.mixing import Mixing

CHAINS, DRAWS = 16, 300  # And as many of warm-up.
PYROS_DRAWS = 40  # In one chain, with short trajectories, or it would not end in time.
TARGET = 10


def rate(infer, data: list[torch.Tensor], chains: int, draws: int, **options: int) -> float:
    """The median bulk ESS of the weights, for each second of a whole run."""
    pyro.set_rng_seed(0)
    start = time.perf_counter()
    kernel = infer.NUTS(placed_workloads.logistic(*data), **options)
    mcmc = infer.MCMC(kernel, draws, num_chains=chains, disable_progbar=True)
    mcmc.run(*data)
    weights = mcmc.get_samples(group_by_chain=True)["weights"].cpu().double().numpy()
    return torch.tensor(Mixing.of(weights).ess_bulk).median().item() / (time.perf_counter() - start)


def figures(device: str, rows: int = 50_000, draws: int = DRAWS) -> Iterator[Figure]:
    on_host = list(workloads.logistic(rows, 20)[1])
    placed, unit = [each.to(device) for each in on_host], "effective draws a second"
    ours = rate(dg, placed, CHAINS, draws)
    yield Figure(f"logistic, {rows:,} rows, {CHAINS} chains", ours, unit)
    theirs = rate(pyro.infer, placed, 1, min(draws, PYROS_DRAWS), max_tree_depth=5)
    yield Figure("against Pyro's NUTS on the same device", ours / theirs, at_least=TARGET)
    yield Figure("against ours on the CPU, with 4 chains", ours / rate(dg, on_host, 4, draws))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    report(figures(parser.parse_args().device))
