"""Compiles a program with Inductor."""

from __future__ import annotations

import copy
import logging
import os
import shutil
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, fx

from .program import Program, Runner

LARGEST_GRAPH = 2500  # Operators. Compile time grows faster than their number.
_log = logging.getLogger("pyro_devguide")
_OPTIONS = {
    "fallback_random": True,  # Draws come from the same kernels as in a replay.
    "size_asserts": False,  # Guards have checked the inputs already.
    "alignment_asserts": False,
    "cpp.dynamic_threads": False,
    "cpp.min_chunk_size": 16384,  # Waking threads costs more than a small loop.
}


def obstacle(program: Program, inputs: Sequence[Tensor]) -> str | None:
    """Why ``program`` is not worth handing to Inductor, if it is not."""
    devices = {tensor.device.type for tensor in inputs}
    if foreign := devices - {"cpu", "cuda", "xpu", "mps"}:
        return f"Inductor has no backend for the device {min(foreign)}"
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if "cpu" in devices and not any(map(shutil.which, compilers)):
        return "no C++ compiler was found"
    if program.size > LARGEST_GRAPH:
        return f"a graph of {program.size:,} operators would take too long to compile"
    return None


def compiled(program: Program, inputs: Sequence[Tensor]) -> Runner:
    with _announced(program.size), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # Of torch's own deprecations, which users cannot mend.
        return _compile(copy.deepcopy(program.graph), program.constants, inputs)


def _compile(graph: fx.Graph, constants: dict[str, Tensor], inputs: Sequence[Tensor]) -> Runner:
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    known = config.get_config_copy()
    options = {key: value for key, value in _OPTIONS.items() if key in known}
    examples = [torch.empty_like(tensor) for tensor in inputs]
    function = compile_fx(fx.GraphModule(constants, graph), examples, config_patches=options)
    return lambda tensors: function(*tensors)  # type: ignore[operator, arg-type]


@contextmanager
def _announced(size: int) -> Iterator[None]:
    message = "pyro_devguide: compiling a step of %d operators. Later runs reuse the result."
    timer = threading.Timer(8.0, _log.warning, (message, size))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
