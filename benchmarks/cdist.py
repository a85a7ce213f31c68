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


def looped_forward(a: Tensor, b: Tensor) -> Tensor:
    """Make one row of ``a`` dense at a time, and multiply the sparse ``b`` by it."""
    b_norms = (b * b) @ b.values().new_ones(b.shape[1])
    result = b_norms.new_empty(len(a), len(b))
    for i in range(len(a)):
        row = a[i].to_dense()
        result[i] = (row @ row + b_norms - 2 * (b @ row)).clamp(min=0).sqrt()
    return result


def looped_backward(a: Tensor, b: Tensor, result: Tensor, grad: Tensor) -> Tensor:
    """The masked gradient, written out: autograd would keep every dense row of the loop."""
    b_columns, pieces = b.t().to_sparse_csr(), []
    for i in range(len(a)):
        row, weights = a[i].coalesce(), grad[i] / result[i]
        pieces.append(weights.sum() * row.values() - (b_columns @ weights)[row.indices()[0]])
    return torch.cat(pieces)


def backward(result: Tensor, side: Tensor) -> Callable[[], object]:
    return partial(torch.autograd.grad, result, side, torch.randn_like(result))


def costs(name: str, a: Tensor, b: Tensor) -> Iterator[Figure]:
    def measure(what: str, call: Callable[[], object]) -> Iterator[Figure]:
        return cost(f"{name}: {what}", call, a.device)

    yield from measure("forward", partial(dg.cdist, a, b))
    yield from measure("looped forward", partial(looped_forward, a, b))
    result = dg.cdist(a, b)
    loop = partial(looped_backward, a, b, result, torch.randn_like(result))
    yield from measure("looped masked backward", loop)

    centres = torch.randn(CENTRES, a.shape[1], device=a.device, requires_grad=True)
    for method, distances in ("", dg.cdist), ("densified ", densified):
        to_centres = backward(distances(a, centres), centres)
        yield from measure(f"{method}backward to {CENTRES} dense centres", to_centres)

    a = a.detach().requires_grad_()
    yield from measure("masked backward", backward(dg.cdist(a, b, masked=True), a))
    yield from measure("full backward", backward(dg.cdist(a, b), a))

    kept: list[Tensor] = []  # The slowest call of all, so it serves the backward pass too.

    def densified_forward() -> None:
        dense = a.detach().to_dense().requires_grad_()
        kept.extend([densified(dense, b), dense])

    yield from measure("densified forward", densified_forward)
    yield from measure("densified backward", backward(*kept))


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
