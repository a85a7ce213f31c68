"""Compiles a program with Inductor: whole, or if it is a long loop, a stretch at a time."""

from __future__ import annotations

import copy
import logging
import os
import shutil
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, fx

from pyro_devguide.capture import rolling
from pyro_devguide.capture.program import Graph, Program, Runner
from pyro_devguide.capture.workspace import with_workspace

_LONG_GRAPH = 600  # Operators.
_LONGEST_GRAPH = 2500  # Compile time grows faster than the number of operators.
_TINY_PRODUCT = 4096  # Multiplications. A call to BLAS costs more than they do.
_CACHED_MATRIX = 1 << 18  # Elements: a megabyte of float32.
_log = logging.getLogger("pyro_devguide")
_OPTIONS = {
    "fallback_random": True,  # Draws come from the same kernels as in a replay.
    "size_asserts": False,  # Guards have checked the inputs already.
    "alignment_asserts": False,
    "cpp.min_chunk_size": 16384,  # Waking threads costs more than a small loop.
}


class Compilation:
    """A plan to compile ``size`` operators, or else the ``obstacle`` to doing so."""

    def __init__(self, program: Program, inputs: Sequence[Tensor]) -> None:
        self._program, self.size = program, program.size
        self.obstacle = _missing_backend({tensor.device.type for tensor in inputs})
        self.loops: list[list[rolling.Stretch]] = []
        if self.obstacle is None and program.size > _LONG_GRAPH:
            loops = rolling.repeated_stretches(program.tape)
            if 2 * sum(len(each) * len(each[0].nodes) for each in loops) > len(program.tape.nodes):
                self.loops, self.size = loops, sum(len(each[0].nodes) for each in loops)
        if self.size > _LONGEST_GRAPH:
            self.obstacle = f"a graph of {self.size:,} operators would take too long to compile"

    def run(self, inputs: Sequence[Tensor]) -> Runner:
        with _announced(self.size), warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # Of torch's own deprecations, which users cannot mend.
            if not self.loops:
                return _compiled(self._program.graph, inputs)
            bodies = []
            for stretches in self.loops:
                tape = rolling.body(stretches[0])
                examples = [source.tensor for source in tape.inputs.values()]
                bodies.append((_compiled(Graph(tape), examples), stretches))
            return Graph(rolling.rolled(self._program.tape, bodies)).replayer()


def _missing_backend(devices: set[str]) -> str | None:
    if foreign := devices - {"cpu", "cuda", "xpu", "mps"}:
        return f"Inductor has no backend for the device {min(foreign)}"
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if "cpu" in devices and not any(map(shutil.which, compilers)):
        return "no C++ compiler was found"
    return None


def _compiled(graph: Graph, inputs: Sequence[Tensor]) -> Runner:
    from torch._functorch import config as autograd_config
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    kernels: list[tuple[list, Any]] = []

    def inner(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        kernels.append((_signature(module.graph), compile_fx_inner(module, *args, **kwargs)))
        return kernels[-1][1]

    known = config.get_config_copy()
    options = {key: value for key, value in _OPTIONS.items() if key in known}
    module, constants = _as_module(graph)
    signature, examples = _signature(module.graph), [*map(torch.empty_like, inputs), *constants]
    # A hit in the outer cache would skip `inner`. Inductor's own cache still holds the kernels.
    with autograd_config.patch(enable_autograd_cache=False):
        function: Any = compile_fx(module, examples, inner, options, _decompositions())
    if [each for each, _ in kernels] == [signature]:
        with suppress(Exception):  # The wrapper's form is no promise of torch's.
            if lean := with_workspace(kernels[0][1].current_callable):
                return lambda tensors: lean(tensors + constants)
    return lambda tensors: function(*tensors, *constants)


def _decompositions() -> dict[Any, Callable]:
    """Inductor's own, except for matrix products on the CPU.

    Tiny ones are spelt out, so that they fuse with the rest. Inductor spells out every product
    with a vector, but its loop beats BLAS only in float32, and for ``x.T @ v`` only while ``x``
    is in the cache: it reads the whole of ``x`` once for every sixteen columns.
    """
    from torch._inductor.decomposition import select_decomp_table

    table, aten = select_decomp_table(), torch.ops.aten

    def is_tiny(a: Tensor, b: Tensor) -> bool:
        exact = a.dtype in (torch.float32, torch.float64)
        return exact and a.is_cpu and a.size(0) * b.numel() <= _TINY_PRODUCT

    def mm(a: Tensor, b: Tensor) -> Tensor:
        return (a[:, :, None] * b).sum(1) if is_tiny(a, b) else table[aten.mm.default](a, b)

    def addmm(bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
        if is_tiny(a, b) and not factors:
            return bias + mm(a, b)
        return table[aten.addmm.default](bias, a, b, **factors)

    def mv(a: Tensor, b: Tensor) -> Tensor:
        loops_well = a.dtype is torch.float32 and (a.stride(1) == 1 or a.numel() <= _CACHED_MATRIX)
        if a.is_cpu and not is_tiny(a, b) and not loops_well:
            return (a @ b[:, None])[:, 0]
        return table[aten.mv.default](a, b)

    return {**table, aten.mm.default: mm, aten.addmm.default: addmm, aten.mv.default: mv}


def _as_module(graph: Graph) -> tuple[fx.GraphModule, list[Tensor]]:
    """Single numbers are written into the kernels; other constants follow the inputs."""
    copied, constants = copy.deepcopy(graph.fx), []
    last_input = copied.find_nodes(op="placeholder")[-1]
    for node in copied.find_nodes(op="get_attr"):
        tensor = graph.constants[str(node.target)]
        if tensor.numel() and (tensor.numel() == 1 or not any(tensor.stride())):
            fill = list(tensor.shape), tensor[(0,) * tensor.dim()].item()
            place: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
            with copied.inserting_after(node):
                new = copied.call_function(torch.ops.aten.full.default, fill, place)
        else:
            constants.append(tensor)
            with copied.inserting_after(last_input):
                new = last_input = copied.placeholder(f"given_{len(constants)}")
        node.replace_all_uses_with(new)
        copied.erase_node(node)
    return fx.GraphModule({}, copied), constants


def _signature(graph: fx.Graph) -> list[int]:
    """If torch's wrappers leave these counts as they are, they only pass tensors through."""
    return [len(graph.find_nodes(op="placeholder")), len(graph.output_node().args[0])]  # type: ignore[arg-type]


@contextmanager
def _announced(size: int) -> Iterator[None]:
    message = "pyro_devguide: compiling %d operators. Later runs reuse the result."
    timer = threading.Timer(8.0, _log.warning, (message, size))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
