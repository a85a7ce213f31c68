"""Compiles a program with Inductor: whole, or if it is a long loop, a stretch at a time."""

from __future__ import annotations

import copy
import logging
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from pyro_devguide.capture.runtime import rerolling, tuning
from pyro_devguide.capture.runtime.base import Backend, Compilation, Unavailable
from pyro_devguide.capture.runtime.flat_graph import FlatGraph
from pyro_devguide.capture.runtime.replay import Graph, Replay, Runner

_LONG_GRAPH = 600  # Operators.
_LONGEST_GRAPH = 2500  # Compile time grows faster than the number of operators.
_WARM, _COLD, _OPERATOR = 3e6, 30e6, 15e3  # Microseconds.
_log = logging.getLogger("pyro_devguide")


class Inductor(Backend):
    """A flat graph as the kernels that torch's Inductor compiled."""

    name = "inductor"

    def __init__(self, runner: Runner, rolled: bool) -> None:
        self._run = runner
        self.description = "run by Inductor" + ", one stretch of a recurrence at a time" * rolled

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._run(tensors)


class InductorCompilation(Compilation):
    """The way from a flat graph to Inductor's kernels.

    For what the native back end does not cover: accelerators, and half precision.
    """

    def __init__(self, program: FlatGraph) -> None:
        self._program, self._size = program, program.size
        self._loops: list[list[rerolling.Stretch]] = []
        if program.size > _LONG_GRAPH:
            loops = rerolling.repeated_stretches(program.tape)
            if 2 * sum(len(each) * len(each[0].nodes) for each in loops) > program.size:
                self._loops, self._size = loops, sum(len(each[0].nodes) for each in loops)
        self.cost = _WARM + self._size * _OPERATOR
        self.cold_cost = _COLD + 2 * self._size * _OPERATOR

    def backends(self, tensors: Sequence[Tensor]) -> Iterable[Backend]:
        kinds = {device.type for device in self._program.devices}
        if foreign := kinds - {"cpu", "cuda", "xpu", "mps"}:
            raise Unavailable(f"Inductor has no backend for the device {min(foreign)}")
        if kinds & {"cuda", "xpu"} and not _has_triton():
            raise Unavailable("Inductor needs Triton, which is missing or does not know this GPU")
        if self._size > _LONGEST_GRAPH:
            raise Unavailable(f"a graph of {self._size:,} operators would take too long to compile")
        with _announced(self._size), warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # Of torch's own deprecations, which users cannot mend.
            backend = Inductor(self._runner(tensors), bool(self._loops))
        yield backend

    def _runner(self, tensors: Sequence[Tensor]) -> Runner:
        if not self._loops:
            return _compiled(Graph(self._program.tape), tensors)
        bodies = []
        for stretches in self._loops:
            tape = rerolling.body(stretches[0])
            examples = [source.tensor for source in tape.inputs.values()]
            bodies.append((_compiled(Graph(tape), examples), stretches))
        return Replay(rerolling.rolled(self._program.tape, bodies))


def _has_triton() -> bool:
    from torch.utils._triton import has_triton

    return has_triton()


def _compiled(graph: Graph, inputs: Sequence[Tensor]) -> Runner:
    from torch._inductor.compile_fx import compile_fx

    options, (module, constants) = tuning.options(graph.fx), _as_module(graph)
    examples = [*map(torch.empty_like, inputs), *constants]
    function: Any = compile_fx(module, examples, config_patches=options)
    return lambda tensors: function(*tensors, *constants)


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


@contextmanager
def _announced(size: int) -> Iterator[None]:
    message = "pyro_devguide: compiling %d operators. Later runs reuse the result."
    timer = threading.Timer(8.0, _log.warning, (message, size))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
