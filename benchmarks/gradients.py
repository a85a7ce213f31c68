"""A compiled gradient beside hand-written C and NumPyro, under two compilers, and on threads."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch

import pyro_devguide as dg
from benchmarks.timing import Figure, report

ROWS, MANY_ROWS, POINTS, GROUPS = 1000, 1_000_000, 200, 50


class Language(NamedTuple):
    """What a model needs of Pyro or of NumPyro."""

    sample: Callable
    dist: Any
    exp: Callable
    stack: Callable

    def normals(self, name: str, *shape: int) -> Any:
        return self.sample(name, self.dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


PYRO = Language(pyro.sample, dist, torch.exp, torch.stack)


def regression(p: Language, x, y):
    weights, log_noise = p.normals("weights", 9), p.normals("log_noise")
    p.sample("y", p.dist.Normal((x * weights).sum(-1), p.exp(log_noise)), obs=y)


def mixture(p: Language, y):
    means, log_sds, odds = p.normals("means", 2), p.normals("log_sds", 2), p.normals("odds")
    classes = p.dist.Categorical(logits=p.stack([0 * odds, odds]))
    p.sample("y", p.dist.MixtureSameFamily(classes, p.dist.Normal(means, p.exp(log_sds))), obs=y)


def softmax(p: Language, x, y):
    p.sample("y", p.dist.Categorical(logits=x @ p.normals("weights", 3, 4)), obs=y)


def counts(p: Language, x, group, y):
    slope, size = p.normals("slope"), p.exp(p.normals("log_size"))
    logits = p.normals("levels", GROUPS)[group] + slope * x
    law = getattr(p.dist, "NegativeBinomialLogits", p.dist.NegativeBinomial)
    p.sample("y", law(size, logits=logits), obs=y)


def data_for(model: Callable, rows: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    normal = partial(torch.randn, dtype=torch.float64)
    if model is counts:
        return [normal(rows), torch.randint(GROUPS, [rows]), torch.poisson(3 * normal(rows).exp())]
    if model is softmax:
        return [normal(rows, 3), torch.randint(4, [rows])]
    return [normal(rows, 9), normal(rows)] if model is regression else [2 * normal(rows)]


def quickest(call: Callable[[], object], number: int = 3) -> float:
    """Microseconds on the clock, which other work on the machine can only add to."""
    return 1e6 * min(timeit.repeat(call, number=number, repeat=12)) / number


def compiled(model: Callable, data: list[torch.Tensor]) -> dg.LogDensity:
    density = dg.LogDensity(partial(model, PYRO), *data)
    for _ in range(120):
        density.value_and_grad(torch.zeros(density.size, dtype=torch.float64))
    return density


@cache
def library_by_hand() -> ctypes.CDLL:
    flags = "-O3", "-march=native", "-ffast-math", "-fopenmp-simd", "-fPIC", "-c"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("by_hand.c")
        code, library = f"{folder}/c.o", f"{folder}/c.so"
        subprocess.run(["gcc", *flags, source, "-o", code], check=True)
        # Linked apart, or fast maths would switch subnormal numbers off for the whole process.
        subprocess.run(["gcc", "-shared", code, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(library)


def by_hand(model: Callable, data: list[torch.Tensor], points: torch.Tensor) -> Callable:
    library, columns = library_by_hand(), [each.double().t().contiguous() for each in data]
    results, work = points.new_empty(len(points), points.shape[1] + 1), points.new_empty(4 * ROWS)
    starts = torch.tensor([each.data_ptr() for each in columns])

    def call() -> torch.Tensor:
        at = [ctypes.c_void_p(t.data_ptr()) for t in (points, results, starts, work, *columns)]
        sizes = map(ctypes.c_long, (*points.shape, ROWS))
        library.at_points(library[model.__name__], *at[:2], *sizes, *at[2:4])
        return results[:, 1:]

    return call


def in_numpyro(model: Callable, data: list[torch.Tensor], points: torch.Tensor) -> Callable:
    """A loop inside one compiled call, as in its NUTS."""
    import jax
    import numpyro

    numpyro.enable_x64()
    language = Language(numpyro.sample, numpyro.distributions, jax.numpy.exp, jax.numpy.stack)
    arguments = language, *(jax.numpy.asarray(each.numpy()) for each in data)
    initialise = numpyro.infer.util.initialize_model
    start, potential, *_ = initialise(jax.random.key(0), model, model_args=arguments)
    unravel = jax.flatten_util.ravel_pytree(start.z)[1]
    slopes = jax.value_and_grad(lambda z: potential(unravel(z)))
    loop, rows = jax.jit(partial(jax.lax.map, slopes)), jax.numpy.asarray(points.numpy())
    return lambda: jax.block_until_ready(loop(rows))


def beside_peers(model: Callable) -> Iterator[Figure]:
    name, data = model.__name__, data_for(model, ROWS)
    density = compiled(model, data)
    points = 0.3 * torch.randn(POINTS, density.size, dtype=torch.float64)
    peer = by_hand(model, data, points)
    torch.testing.assert_close(density.value_and_grad(points)[1], peer())
    ours = quickest(partial(density.value_and_grad, points)) / POINTS
    yield Figure(f"{name}, a gradient", ours, "µs")
    yield Figure(f"{name}, against C by hand", ours * POINTS / quickest(peer), at_most=2)
    around = quickest(partial(density.value_and_grad, points[0]), 200) - ours
    yield Figure(f"{name}, around one call", around, "µs", at_most=30)
    if find_spec("numpyro"):
        theirs = quickest(in_numpyro(model, data, points)) / POINTS
        yield Figure(f"{name}, NumPyro against ours", theirs / ours, at_least=1)
    if shutil.which("clang"):
        os.environ["CC"] = "clang"
        other = quickest(partial(compiled(model, data).value_and_grad, points)) / POINTS
        os.environ["CC"] = "gcc"
        yield Figure(f"{name}, clang against gcc", other / ours, at_most=1.2)


def on_two_threads(model: Callable) -> Figure:
    density, times = compiled(model, data_for(model, MANY_ROWS)), []
    point = 0.3 * torch.randn(density.size, dtype=torch.float64)
    for threads in (2, 1):
        torch.set_num_threads(threads)
        times.append(quickest(partial(density.value_and_grad, point)))
    name = f"{model.__name__}, a million rows, two threads"
    return Figure(name, times[1] / times[0], at_least=1.7)


def peak_memory(name: str, compiler: str) -> float:
    """Of a new process that takes some steps on a million rows."""
    command = [sys.executable, "-m", "benchmarks.gradients", name]
    return float(subprocess.check_output(command, env=os.environ | {"CC": compiler}))


def take_steps(name: str) -> None:
    import resource

    model, data = partial(globals()[name], PYRO), data_for(globals()[name], MANY_ROWS)

    pyro.enable_validation(False)  # The models have no plates.
    svi = dg.SVI(model, dg.AutoNormal(model), pyro.optim.Adam({}), dg.Trace_ELBO(), compile=True)
    for _ in range(5):
        svi.step(*data)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def figures() -> Iterator[Figure]:
    os.environ["CC"] = "gcc"
    torch.set_num_threads(1)
    for model in (regression, mixture, softmax, counts):
        yield from beside_peers(model)
        yield on_two_threads(model)
        ratio = peak_memory(model.__name__, "gcc") / peak_memory(model.__name__, "none")
        yield Figure(f"{model.__name__}, a million rows, memory against replay", ratio, at_most=1.1)


if __name__ == "__main__":
    take_steps(sys.argv[1]) if sys.argv[1:] else report(figures())
