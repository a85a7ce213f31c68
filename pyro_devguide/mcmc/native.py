"""The kernel for the CPU: whole transitions in C, with the chains on torch's threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.capture.runtime import compiler
from pyro_devguide.capture.runtime.openmp import allow_forks
from pyro_devguide.capture.runtime.symbols import address, torch_function
from pyro_devguide.mcmc.kernel import Block, Outcome, Trajectory, TransitionKernel
from pyro_devguide.mcmc.metric import Metric
from pyro_devguide.mcmc.one_pass import quickest_gradient
from pyro_devguide.mcmc.target import Target
from pyro_devguide.rng import Streams
from pyro_devguide.thresholds import THRESHOLDS

if TYPE_CHECKING:
    from pyro_devguide.capture.transforms import Map

_LEAST_SHARE = 0.5  # Of the tuned duration, within which NUTS looks for no U-turn.
_FIGURES = len(Outcome._fields)
_ADDRESSES = "parallel densities scale basis excess step_sizes starts memory rows"
_SIZES = "threads chains size quads rank room point_bytes result_bytes"
_COUNTS = "seed first count least_steps most_steps is_jittered next"


class _Job(ctypes.Structure):
    """What a call to the C kernel is to do.

    As in ``transitions.c``.
    """

    _fields_ = (
        *((name, ctypes.c_int64) for name in f"{_ADDRESSES} {_SIZES} {_COUNTS}".split()),
        *((name, ctypes.c_double) for name in ("duration", "divergence")),
    )


class _CompiledDensity:
    """A workspace for each chain, which C runs with no help from Python."""

    is_threaded = True

    def __init__(self, slopes: Map, chains: int) -> None:
        self._slopes, self._own = slopes, [slopes.new_workspace() for _ in range(chains)]
        run = address(self._own[0][0].executable.library.dg_run)
        self.rows = [
            (run, w.frame.entry, ctypes.addressof(w.frame), x.data_ptr(), w.outputs[0].data_ptr())
            for w, x in self._own
        ]
        self.dtypes = self._own[0][1].dtype, self._own[0][0].outputs[0].dtype

    def begin(self) -> None:
        """Follow the data, which may have changed since the last block."""
        others = self._slopes.other_inputs()
        for workspace, point in self._own:
            workspace.bind([point, *others])
            workspace.refresh()
            if len(self._own) > 1:  # The threads are busy with other chains.
                workspace.frame.threads = 1

    def end(self) -> None:
        pass


class _CalledDensity:
    """A density in Python, which C calls back. An error ends the block, and is raised after it."""

    is_threaded = False
    dtypes = torch.float64, torch.float64

    def __init__(self, value_and_grad: Callable, points: Tensor) -> None:
        self._value_and_grad, self._error = value_and_grad, list[BaseException]()
        (chains, size), self._dtype = points.shape, points.dtype
        self._point, self._results = (_zeros(size), _zeros(size + 1))
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2)(self._run)
        row = address(self._callback), 0, 0, self._point.data_ptr(), self._results.data_ptr()
        self.rows = [row] * chains

    def begin(self) -> None:
        pass

    def end(self) -> None:
        if self._error:
            raise self._error.pop()

    def _run(self, *_: Any) -> bool:
        try:
            if not self._error:
                point = self._point.to(self._dtype, copy=True)
                self._results[0], self._results[1:] = self._value_and_grad(point)
        except BaseException as error:
            self._error.append(error)
        return not self._error


class NativeKernel(TransitionKernel):
    """Raises `Unavailable` if there is no compiler."""

    def __init__(self, target: Target, points: Tensor, streams: Streams) -> None:
        self._transitions = _library(compiler.find()).dg_transitions
        chains, size = points.shape
        self._metric: Metric | None = None
        self._density: _CompiledDensity | _CalledDensity
        if isinstance(slopes := target.compiled(points[0]), str):
            self._density = _CalledDensity(quickest_gradient(target.density, points), points)
            self.description = f"in C, and call Python for each gradient, because {slopes}"
        else:
            self._density = _CompiledDensity(slopes, chains)
            self.description = "as native code, with the model's density"
            allow_forks()
        self._job = job = _Job(parallel=torch_function("GOMP_parallel") or 0)
        job.chains, job.size, job.quads = chains, size, -(-size // 4)
        job.point_bytes, job.result_bytes = (dtype.itemsize for dtype in self._density.dtypes)
        job.seed, job.divergence = streams.number("chains"), THRESHOLDS.divergence
        self._arrays: dict[str, np.ndarray] = {}
        self._give(densities=np.array(self._density.rows, np.int64))

    def run(self, position: Tensor, trajectory: Trajectory, first: int, count: int) -> Block:
        job, density = self._job, self._density
        if trajectory.metric is not self._metric:
            self._take_up(trajectory.metric)
        job.first, job.count, job.most_steps = first, count, trajectory.most_steps
        job.duration = 0 if trajectory.ends_at_a_turn else trajectory.duration
        # Many narrow directions turn long before a wide one, which would then hardly be explored.
        job.least_steps = int(_LEAST_SHARE * trajectory.duration / trajectory.step_sizes.max())
        job.is_jittered = trajectory.is_jittered
        job.threads = torch.get_num_threads() if density.is_threaded and job.chains > 1 else 1
        trees = 1 + trajectory.most_steps.bit_length() * trajectory.ends_at_a_turn
        job.room = 9 + 5 * trees
        rows = np.zeros((job.chains, count, _FIGURES + 3 * job.size))
        self._give(
            starts=np.ascontiguousarray(position.double().numpy(force=True)),
            step_sizes=np.ascontiguousarray(trajectory.step_sizes, np.float64),
            memory=np.zeros((job.chains, job.room, 4 * job.quads)),
            rows=rows,
        )
        density.begin()
        self._transitions(ctypes.byref(job))
        density.end()
        return _block(rows.swapaxes(0, 1), position.dtype)

    def _take_up(self, metric: Metric) -> None:
        scale, basis, stretch = (each.double().numpy(force=True) for each in metric)
        basis, excess = basis[stretch != 1], stretch[stretch != 1] - 1
        scale, basis, excess = map(_padded, (scale, basis, excess))
        self._metric, self._job.rank = metric, len(excess)
        self._give(scale=scale, basis=basis, excess=excess)

    def _give(self, **arrays: np.ndarray) -> None:
        self._arrays |= arrays
        for name, array in arrays.items():
            setattr(self._job, name, array.ctypes.data)


@cache
def _library(toolchain: compiler.Compiler) -> ctypes.CDLL:
    return toolchain.load(files(__package__).joinpath("transitions.c").read_text(encoding="utf-8"))


def _block(rows: np.ndarray, dtype: torch.dtype) -> Block:
    """Each part is a copy, so that keeping the draws does not keep the rest."""
    types: Sequence[Any] = (*[dtype] * 3, torch.bool, torch.bool, dtype, torch.long)
    figures, vectors = torch.from_numpy(rows).tensor_split([_FIGURES], -1)
    outcome = (x.to(kind, copy=True) for x, kind in zip(figures.unbind(-1), types, strict=True))
    points, gradients, ends = (each.to(dtype, copy=True) for each in vectors.chunk(3, -1))
    return Block(points, gradients, ends, Outcome._make(outcome))


def _padded(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.pad(array, [(0, -n % 4) for n in array.shape]))


def _zeros(size: int) -> Tensor:
    return torch.zeros(size, dtype=torch.float64, device="cpu")
