"""Inductor options for our graphs, where its defaults are wrong or too slow to compile."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from pyro_devguide.capture.runtime.base import Unavailable

aten = torch.ops.aten

_LONGEST_EXPANSION = 10_000  # Operators.
_OPTIONS = {
    "fallback_random": True,  # Draws come from the same kernels as in a replay.
    "size_asserts": False,  # Guards have checked the inputs already.
    "alignment_asserts": False,
}


def options(graph: fx.Graph) -> dict[str, Any]:
    """The options for ``graph``, less any that this version of torch lacks.

    Inductor writes an elementwise operand out again at each use, so twenty turns of
    ``u + a * u * (1 - u)`` would take hours. It can be told to store shared results sooner.
    """
    from torch._inductor import config

    wanted: dict[str, Any] = dict(_OPTIONS)
    if _expands_too_far(graph, stores_shared=False):
        if _expands_too_far(graph, stores_shared=True):
            raise Unavailable("a chain of elementwise operators would take too long to compile")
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
