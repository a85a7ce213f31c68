"""The table of lowering rules, which `reductions`, `indexing` and `linalg` fill."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

aten = torch.ops.aten
LoweringRule = TypeVar("LoweringRule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
"""Each is called as ``rule(writer, dtype, *args, **kwargs)``, with the operator's own arguments
and windows for tensors; ``dtype`` is that of the first result. It returns a window for each
result, or None to leave the call to ATen."""


def lowers(*operators: Any) -> Callable[[LoweringRule], LoweringRule]:
    def register(rule: LoweringRule) -> LoweringRule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register
