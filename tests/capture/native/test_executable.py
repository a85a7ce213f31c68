"""What an executable shares between runs, lengths of data and threads."""

from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from tests.support.native import compiled
from tests.support.sanitisers import run_sanitised


def counts(x, y):
    weights = pyro.sample("weights", dist.Normal(x.new_zeros(3), 1.0).to_event(1))
    pyro.sample("y", dist.Poisson((x @ weights).exp()), obs=y)


def density_of_counts(rows):
    x = torch.randn(rows, 3, dtype=torch.float64)
    y = torch.poisson(x[:, 0].exp())
    density = dg.LogDensity(counts, x, y)
    while density._current().direct is None:
        density.value_and_grad(x[0])
    return density, x, y


def slopes_by_hand(weights, x, y):
    return (y - (x @ weights).exp()) @ x - weights


def test_data_of_another_length_use_the_same_library():
    first, second = (density_of_counts(rows)[0]._current().direct.slopes for rows in (700, 1013))
    assert first.executable.source == second.executable.source


def test_terms_of_the_data_are_kept_until_the_data_change_by_any_means():
    w, y = torch.randn(()), torch.rand(50)
    native = compiled(lambda w, y: [(w * y.lgamma()).sum()], w, y, steady={1})
    assert native.executable.data == native.executable.inputs[1:]
    for change in (lambda: None, lambda: y.mul_(2), lambda: y.numpy().__setitem__(49, 7.0)):
        change()
        torch.testing.assert_close(native([w, y])[0], (w * y.lgamma()).sum())
    torch.testing.assert_close(native([w, y + 1])[0], (w * (y + 1).lgamma()).sum())


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="torch's BLAS may be hidden")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_large_linear_algebra_calls_blas_from_c(dtype):
    def function(a, b):
        factor = torch.linalg.cholesky_ex(a.T @ a + torch.eye(90))[0]
        solved = torch.linalg.solve_triangular(factor, b, upper=False)
        return [factor, solved, a @ b, b.T @ a[:, :90].T, a[::2] @ b[:, 0]]

    a, b = torch.randn(400, 90, dtype=dtype) / 20, torch.randn(90, 70, dtype=dtype)
    native = compiled(function, a, b)
    assert not native.executable.aten_calls and "dg_product_f" in native.executable.source
    torch.testing.assert_close(list(native([a, b])), function(a, b), rtol=1e-4, atol=1e-4)


def test_threads_share_a_density_and_each_gets_its_own_numbers():
    density, x, y = density_of_counts(2000)
    points = 0.3 * torch.randn(400, 3, dtype=torch.float64)
    with ThreadPoolExecutor(4) as pool:
        found = [slopes for _, slopes in pool.map(density.value_and_grad, points)]
    torch.testing.assert_close(found, [slopes_by_hand(each, x, y) for each in points])


OVERRUNS = """
import torch
from pyro_devguide.capture.runtime import arena, executable, workspace
from tests.support.native import CASES, NEVER_EMPTY, check, compiled

def apart(uses):  # In one arena, an overrun would land unseen in a neighbour.
    return dict.fromkeys((value for values in uses for value in values), 0), 0

class Apart(workspace.Workspace):
    def __init__(self, code):
        self.own = {v: torch.empty(v.shape, dtype=v.dtype) for v in code.offsets}
        super().__init__(code)
        self._table[code.arena_places] -= self._arena.data_ptr()
        for value, tensor in self.own.items():
            self._table[code.table.places.get(value, [])] += tensor.data_ptr()

    def _view(self, window):
        self._memory.update(self.own)
        return super()._view(window)

def backend(tape, steady):
    return Apart(executable.Executable(tape, steady))

lay_out, arena.lay_out = arena.lay_out, apart
for seed, kinds in enumerate([{}, {"special": True}, {"special": True}, {"empty": True}]):
    names = [name for name in CASES if not ("empty" in kinds and name in NEVER_EMPTY)]
    for group in range(4):
        dtype = (torch.float32, torch.float64)[seed % 2]
        check({name: CASES[name] for name in names[group::4]}, 30 + seed, dtype, backend, **kinds)
print("clean", flush=True)
arena.lay_out, x = lay_out, torch.ones(64)
native = compiled(lambda x: [x.exp()], x)
native([x])
native._table[native.executable.table.places[native.executable.inputs[0]]] += 32  # To be seen.
native([x])
"""

RACES = """
import sys
from concurrent.futures import ThreadPoolExecutor
import torch
from tests.capture.native.test_executable import density_of_counts

density, x, _ = density_of_counts(20_000)
with ThreadPoolExecutor(3) as pool:
    list(pool.map(density.value_and_grad, 0.1 * x[:300]))
    list(pool.map(density.value_and_grad, 0.1 * x[:300].view(30, 10, 3)))
    print("clean", file=sys.stderr, flush=True)
    shared = density._current().direct.slopes.workspace()[0]  # The sanitiser must see this.
    list(pool.map(lambda _: shared.run(), range(300)))
"""


@pytest.mark.slow
def test_under_address_sanitizer(pytestconfig):
    done = run_sanitised("address", "libasan.so", OVERRUNS, pytestconfig.rootpath)
    assert done.stdout.strip() == "clean", done.stderr
    assert "heap-buffer-overflow" in done.stderr


@pytest.mark.slow
def test_under_thread_sanitizer(pytestconfig):
    done = run_sanitised("thread", "libtsan.so", RACES, pytestconfig.rootpath)
    before, _, after = done.stderr.partition("clean\n")
    assert "data race" not in before and "data race" in after, done.stderr
