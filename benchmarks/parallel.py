"""Steps of regressions on a million rows: one one-thread process against two.

    python -m benchmarks.parallel [--device cuda] [--rows N]

It needs two free cores, or two GPUs. All timings come from the same two processes, in turns:
while rank 0 takes steps on all the rows, rank 1 sleeps.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
import torch.distributed
import torch.multiprocessing

import pyro_devguide as dg
from benchmarks.timing import Figure, report, seconds

TURNS, STEPS = 25, 7
LATENCY, BANDWIDTH = 50e-6, 1.25e9  # Assumed for the estimates: 10 Gbit/s Ethernet.


def normal(mean, spread):
    return dist.Normal(mean, spread)


def negative_binomial(log_mean, shape):
    return dist.NegativeBinomial(shape, logits=log_mean - shape.log())


# The first two spend their time in reading the features, and the last in arithmetic.
CASES = {
    "Normal, 20 columns": (normal, 20),
    "Normal, 100 columns": (normal, 100),
    "Negative binomial, 20 columns": (negative_binomial, 20),
}


class Times(NamedTuple):
    """Seconds for a step. ``apart`` is on half the rows in each process, with no talking."""

    one: float
    two: float
    apart: float


def stepper(name, likelihood, x, y, shard=None):
    def model(x, y):
        prior = dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1)
        weights = pyro.sample(f"{name}_weights", prior)
        spread = pyro.sample(f"{name}_spread", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", likelihood(x @ weights, spread), obs=y)

    guide, optim = dg.AutoNormal(model), pyro.optim.Adam({"lr": 0.01})
    svi = dg.SVI(model, guide, optim, dg.Trace_ELBO(), compile=True, shard=shard)
    return svi, lambda: svi.step(x, y)


def in_turn(step, takes_part: bool = True) -> float:
    """The slower rank's median time."""
    torch.distributed.barrier()
    mine = torch.tensor(statistics.median(seconds(step) for _ in range(STEPS)) if takes_part else 0)
    mine = mine.double()
    torch.distributed.all_reduce(mine, torch.distributed.ReduceOp.MAX)
    return mine.item()


def measure(likelihood, columns: int, rows: int, rank: int, device: torch.device):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    x = torch.randn(rows, columns) / columns**0.5
    y = likelihood(x @ torch.randn(columns), torch.tensor(2.0)).sample()
    x, y = x.to(device), y.to(device)

    _, alone = stepper("alone", likelihood, x, y)
    svi, together = stepper("together", likelihood, x, y, shard="rows")
    _, apart = stepper("apart", likelihood, x.chunk(2)[rank], y.chunk(2)[rank])
    turns = [
        Times(in_turn(alone, rank == 0), in_turn(together), in_turn(apart))
        for _ in range(1 + TURNS)  # The first turn compiles.
    ]
    if rank == 0:
        print(svi.explain(), end="\n\n", file=sys.stderr)
    buffer = torch.zeros_like(svi._replica.exchange.buffer)
    all_reduce = in_turn(lambda: svi._replica.sharding.team.total(buffer)[0].item())
    return turns[1:], buffer.nbytes, all_reduce


def run_rank(rank: int, options: argparse.Namespace, meeting: str, results) -> None:
    torch.set_num_threads(1)
    on_gpu = options.device == "cuda"
    if not on_gpu and hasattr(os, "sched_setaffinity"):  # Or both may be woken on one core.
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[-1 - rank]})
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    torch.distributed.init_process_group(backend, meeting, world_size=2, rank=rank)
    measured = {name: measure(*case, options.rows, rank, device) for name, case in CASES.items()}
    if rank == 0:
        results.put(measured)
    torch.distributed.destroy_process_group()


def figures(case: str, turns: list[Times], size: int, all_reduce: float) -> Iterator[Figure]:
    one, two, _ = map(statistics.median, zip(*turns, strict=True))
    yield Figure(f"{case}: step on one rank", 1e3 * one, "ms")
    yield Figure(f"{case}: step on two ranks", 1e3 * two, "ms")
    gain = statistics.median(turn.one / turn.two for turn in turns)
    yield Figure(f"{case}: two ranks against one", gain, at_least=1.6)
    ceiling = statistics.median(turn.one / turn.apart for turn in turns)
    yield Figure(f"{case}: two processes that never talk, against one", ceiling)
    yield Figure(f"{case}: all-reduced in each step", size, "bytes")
    yield Figure(f"{case}: that all-reduce alone", 1e3 * all_reduce, "ms")
    # What two ranks take beyond half of one's time is taken to stay, however many there are.
    fixed = max(two - one / 2, all_reduce)
    for ranks in (4, 16, 64):
        ring = 2 * (ranks - 1) * (LATENCY + size / ranks / BANDWIDTH)
        estimate = one / (one / ranks + fixed + ring)
        yield Figure(f"{case}: estimate for {ranks} ranks, not measured", estimate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rows", type=int, default=1_000_000)
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(folder, "meeting").as_uri()
        torch.multiprocessing.spawn(run_rank, (parser.parse_args(), meeting, results), nprocs=2)
    report(row for case, measured in results.get().items() for row in figures(case, *measured))


if __name__ == "__main__":
    main()
