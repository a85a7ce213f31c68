"""Where our graphs need other options and decompositions than Inductor's defaults."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from pyro_devguide.capture.ir.tape import Uncapturable

aten = torch.ops.aten

_TINY_PRODUCT = 4096  # Multiplications. A call to BLAS costs more than they do.
_CACHED_MATRIX = 1 << 18  # Elements: a megabyte of float32.
_LONGEST_EXPANSION = 10_000  # Operators.
_OPTIONS = {
    "fallback_random": True,  # Draws come from the same kernels as in a replay.
    "size_asserts": False,  # Guards have checked the inputs already.
    "alignment_asserts": False,
    "cpp.min_chunk_size": 16384,  # Waking threads costs more than a small loop.
}


def options(graph: fx.Graph) -> dict[str, Any]:
    """Those that this version of torch knows.

    Inductor writes an elementwise operand out again at each use, so twenty turns of
    ``u + a * u * (1 - u)`` would take hours. It can be told to store shared results sooner.
    """
    from torch._inductor import config

    wanted = dict(_OPTIONS)
    if _expands_too_far(graph, stores_shared=False):
        if _expands_too_far(graph, stores_shared=True):
            raise Uncapturable("a chain of elementwise operators would take too long to compile")
        wanted["realize_opcount_threshold"] = 10
    known = config.get_config_copy()
    return {key: value for key, value in wanted.items() if key in known}


def _expands_too_far(graph: fx.Graph, stores_shared: bool) -> bool:
    sizes: dict[fx.Node, int] = {}
    for node in graph.nodes:
        operands: list[fx.Node] = []
        fx.map_arg((node.args, node.kwargs), operands.append)
        size = 1 + sum(sizes[each] for each in operands) if _is_inlined(node) else 1
        if size > _LONGEST_EXPANSION:
            return True
        sizes[node] = 1 if stores_shared and len(node.users) > 1 else size
    return False


def _is_inlined(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return torch.Tag.pointwise in node.target.tags or node.target is aten._to_copy.default
    return node.op == "call_method"  # A view.


def decompositions() -> dict[Any, Callable]:
    """Inductor's own, except where they are slow or fail on the CPU.

    Tiny matrix products are spelt out, so that they fuse with the rest. Inductor spells out every
    product with a vector, but its loop beats BLAS only in float32, and for ``x.T @ v`` only while
    ``x`` is in the cache: it reads the whole of ``x`` once for every sixteen columns.
    """
    from torch._inductor.decomposition import select_decomp_table

    table = select_decomp_table()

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

    return {
        **table,
        aten.mm.default: mm,
        aten.addmm.default: addmm,
        aten.mv.default: mv,
        aten.min.dim: partial(_extreme_flag, torch.all, torch.argmin),
        aten.max.dim: partial(_extreme_flag, torch.any, torch.argmax),
    }


def _extreme_flag(
    value: Callable, index: Callable, x: Tensor, dim: int, keepdim: bool = False
) -> Any:
    """Constraints take the ``min`` of flags. From float64, Inductor's C++ for it does not build."""
    if x.dtype is not torch.bool:
        return NotImplemented
    return value(x, dim, keepdim), index(x.int(), dim, keepdim)
