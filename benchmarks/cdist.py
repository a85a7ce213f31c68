"""``cdist`` beside scikit-learn, densifying and a loop over rows.

Run as ``python -m benchmarks.cdist``. Peak memory on a CPU is read from Linux's /proc.
"""

import argparse
import ctypes
import re
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
from sklearn.metrics.pairwise import euclidean_distances
from torch import Tensor

import pyro_devguide as dg
from benchmarks.timing import Figure, report, seconds

SHAPES = [(4000, 50_000, 50), (2000, 2000, 100)]  # Rows, columns, entries in a row.
CENTRES = 64
LOOPED_ROWS = 100


def random_rows(n: int, width: int, entries: int, seed: int) -> scipy.sparse.csr_array:
    rng = np.random.default_rng(seed)
    columns = np.sort([rng.choice(width, entries, replace=False) for _ in range(n)]).ravel()
    values = rng.standard_normal(n * entries, dtype=np.float32)
    return scipy.sparse.csr_array((values, columns, np.arange(n + 1) * entries), (n, width))


def to_torch(x: scipy.sparse.csr_array, device: torch.device) -> Tensor:
    parts = map(torch.from_numpy, (x.indptr, x.indices, x.data))
    return torch.sparse_csr_tensor(*parts, x.shape, check_invariants=True).to(device)


def timed(call: Callable[[], object], device: torch.device) -> float:
    def finished() -> None:
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return seconds(finished)


def cost(name: str, call: Callable[[], object], device: torch.device) -> Iterator[Figure]:
    """Time one call, and find the most memory it adds to what the process holds already."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        time = timed(call, device)
        peak = torch.cuda.max_memory_allocated(device)
    else:
        ctypes.CDLL(None).malloc_trim(0)  # Or the call would reuse freed memory unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = resident_peak()
        time = timed(call, device)
        peak = resident_peak()
    yield Figure(name, 1e3 * time, "ms")
    yield Figure(f"{name}, peak memory", (peak - before) / 1e6, "MB")


def resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def against_scikit_learn(
    name: str, a: scipy.sparse.csr_array, b: scipy.sparse.csr_array, device: torch.device
) -> Iterator[Figure]:
    calls = (
        partial(dg.cdist, to_torch(a, device), to_torch(b, device)),
        partial(euclidean_distances, a, b),
    )
    np.testing.assert_allclose(calls[0]().cpu(), calls[1](), rtol=1e-5)
    rounds = [[timed(call, device) for call in calls] for _ in range(11)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    yield Figure(f"{name}: forward", 1e3 * ours, "ms")
    yield Figure(f"{name}: forward, over scikit-learn's", ours / theirs, at_most=1.5)


def densified(a: Tensor, b: Tensor) -> Tensor:
    return torch.cdist(a.to_dense(), b.to_dense())


def looped(a: Tensor, b: Tensor, result: Tensor) -> None:
    """Make one row of ``a`` dense at a time, and multiply the sparse ``b`` by it."""
    b_norms = (b * b) @ b.values().new_ones(b.shape[1])
    for i in range(LOOPED_ROWS):
        row = a[i].to_dense()
        result[i] = (row @ row + b_norms - 2 * (b @ row)).clamp(min=0).sqrt()


def backward(result: Tensor, *sides: Tensor) -> Callable[[], object]:
    return partial(torch.autograd.grad, result, sides, torch.randn_like(result))


def costs(name: str, a: Tensor, b: Tensor) -> Iterator[Figure]:
    n, width = a.shape
    measure = partial(cost, device=a.device)
    yield from measure(f"{name}: forward", partial(dg.cdist, a, b))
    yield from measure(f"{name}: densified forward", partial(densified, a, b))
    loop = partial(looped, a, b, torch.empty(n, n, device=a.device))
    yield Figure(f"{name}: looped forward", 1e3 * timed(loop, a.device) * n / LOOPED_ROWS, "ms")

    centres = torch.randn(CENTRES, width, device=a.device, requires_grad=True)
    for method, distances in ("", dg.cdist), ("densified ", densified):
        to_centres = backward(distances(a, centres), centres)
        yield from measure(f"{name}: {method}backward to {CENTRES} dense centres", to_centres)

    a = a.detach().requires_grad_()
    yield from measure(f"{name}: masked backward", backward(dg.cdist(a, b, masked=True), a))
    yield from measure(f"{name}: full backward", backward(dg.cdist(a, b), a))
    dense = a.detach().to_dense().requires_grad_()
    yield from measure(f"{name}: densified backward", backward(densified(dense, b), dense))


def figures(device: torch.device) -> Iterator[Figure]:
    for n, width, entries in SHAPES:
        a, b = (random_rows(n, width, entries, seed) for seed in range(2))
        name = f"{n:,} x {width:,}"
        for dtype in "float32", "float64":
            pair = a.astype(dtype), b.astype(dtype)
            yield from against_scikit_learn(f"{name}, {dtype}", *pair, device)
        yield from costs(name, to_torch(a, device), to_torch(b, device))

    a, b = (to_torch(random_rows(4000, 10**8, 50, seed), device) for seed in range(2))
    yield from cost("4,000 x 10^8: forward", partial(dg.cdist, a, b), device)
    masked = backward(dg.cdist(a.requires_grad_(), b, masked=True), a)
    yield from cost("4,000 x 10^8: masked backward", masked, device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    report(figures(parser.parse_args().device))
