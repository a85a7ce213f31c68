"""Compiles a program with Inductor: whole, or if it is a long loop, a stretch at a time."""

from __future__ import annotations

import copy
import logging
import os
import shutil
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, fx

from pyro_devguide.capture.backends import rolling, tuning
from pyro_devguide.capture.backends.program import Graph, Program, Runner
from pyro_devguide.capture.backends.workspace import with_workspace

_LONG_GRAPH = 600  # Operators.
_LONGEST_GRAPH = 2500  # Compile time grows faster than the number of operators.
_log = logging.getLogger("pyro_devguide")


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
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    kernels: list[tuple[list, Any]] = []

    def inner(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        kernels.append((_signature(module.graph), compile_fx_inner(module, *args, **kwargs)))
        return kernels[-1][1]

    options, decompositions = tuning.options(graph.fx), tuning.decompositions()
    module, constants = _as_module(graph)
    signature, examples = _signature(module.graph), [*map(torch.empty_like, inputs), *constants]
    # A hit in the outer cache would skip `inner`. Inductor's own cache still holds the kernels.
    with autograd_config.patch(enable_autograd_cache=False):
        function: Any = compile_fx(module, examples, inner, options, decompositions)
    if [each for each, _ in kernels] == [signature]:
        with suppress(Exception):  # The wrapper's form is no promise of torch's.
            if lean := with_workspace(kernels[0][1].current_callable):
                return lambda tensors: lean(tensors + constants)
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
