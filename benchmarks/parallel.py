"""A step of a regression on a million rows: one one-thread process against two.

    python -m benchmarks.parallel [--device cuda] [--rows N] [--columns N]

It needs two free cores, or two GPUs. Both timings come from the same two processes, in turns:
while rank 0 takes steps on all the rows, rank 1 sleeps.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
import torch.distributed
import torch.multiprocessing

import pyro_devguide as dg
from benchmarks.timing import Figure, report, seconds

TURNS, STEPS = 7, 20
LATENCY, BANDWIDTH = 50e-6, 1.25e9  # Assumed for the estimates: 10 Gbit/s Ethernet.


def regression(x, y):
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(x @ weights, noise), obs=y)


def step_seconds(step) -> tuple[float, float]:
    """The median time of a step by the clock, and in this process's CPU time."""
    times = []
    for _ in range(STEPS):
        start = time.process_time()
        times.append((seconds(step), time.process_time() - start))
    return tuple(map(statistics.median, zip(*times, strict=True)))


class OtherNormal(dg.AutoNormal):
    """The same guide, with other names in the param store."""


def trainer(guide, shard):
    optim = pyro.optim.Adam({"lr": 0.01})
    return dg.SVI(regression, guide, optim, dg.Trace_ELBO(), compile=True, shard=shard)


def measure(rank: int, options: argparse.Namespace, meeting: str, results) -> None:
    torch.set_num_threads(1)
    on_gpu = options.device == "cuda"
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    torch.distributed.init_process_group(backend, meeting, world_size=2, rank=rank)
    pyro.set_rng_seed(0)
    x = torch.randn(options.rows, options.columns)
    y = x @ torch.randn(options.columns) + torch.randn(options.rows)
    x, y = x.to(device), y.to(device)

    alone = trainer(dg.AutoNormal(regression).initialize(x, y), None)
    together = trainer(OtherNormal(regression).initialize(x, y), "rows")
    pairs = []
    for _ in range(1 + TURNS):  # The first turn compiles.
        one = step_seconds(lambda: alone.step(x, y)) if rank == 0 else None
        torch.distributed.barrier()
        pairs.append((one, step_seconds(lambda: together.step(x, y))))
    if rank == 0:
        print(alone.explain(), together.explain(), sep="\n\n", file=sys.stderr)
    buffer = torch.zeros_like(together._replica.exchange.buffer)
    all_reduce = step_seconds(lambda: torch.distributed.all_reduce(buffer) or buffer[0].item())
    if rank == 0:
        results.put((pairs[1:], buffer.nbytes, all_reduce[0]))
    torch.distributed.destroy_process_group()


def figures(pairs, size: int, all_reduce: float) -> Iterator[Figure]:
    one, two = (statistics.median(t[0] for t in column) for column in zip(*pairs, strict=True))
    by_clock, by_cpu = (statistics.median(a[i] / b[i] for a, b in pairs) for i in range(2))
    yield Figure("Step on one rank", 1e3 * one, "ms")
    yield Figure("Step on two ranks", 1e3 * two, "ms")
    yield Figure("Two ranks against one", by_clock, at_least=1.6)
    yield Figure("The same in rank 0's CPU time, which leaves out waiting", by_cpu)
    yield Figure("All-reduced in each step", size, "bytes")
    yield Figure("That all-reduce alone", 1e3 * all_reduce, "ms")
    # What two ranks take beyond half of one's time is taken to stay, however many there are.
    fixed = max(two - one / 2, all_reduce)
    for ranks in (4, 8, 16, 64):
        ring = 2 * (ranks - 1) * (LATENCY + size / ranks / BANDWIDTH)
        yield Figure(
            f"Estimate for {ranks} ranks, not measured", one / (one / ranks + fixed + ring)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=20)
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(folder, "meeting").as_uri()
        torch.multiprocessing.spawn(measure, (parser.parse_args(), meeting, results), nprocs=2)
    report(figures(*results.get()))


if __name__ == "__main__":
    main()
