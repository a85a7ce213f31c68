"""Allocates a compiled graph's small work buffers once, rather than at every call.

Inductor's Python wrapper creates each intermediate tensor anew. For a small model that takes
twenty times as long as the kernel. The wrapper is straight-line code, so the statements that
depend on no input and reach no output can simply be run ahead.
"""

from __future__ import annotations

import ast
import inspect
import math
import textwrap
from collections.abc import Callable

from pyro_devguide.capture.program import Runner

_LARGEST_KEPT = 1 << 18  # Elements. Larger buffers are worth freeing between uses.


def with_workspace(wrapper: Callable) -> Runner | None:
    """``wrapper`` with its allocations hoisted; None unless it is plain code for the CPU."""
    (function,) = ast.parse(textwrap.dedent(inspect.getsource(wrapper))).body
    plain = (ast.Assign, ast.Expr, ast.Delete, ast.Return)
    if not isinstance(function, ast.FunctionDef) or function.name != "call":
        return None
    assigned = [name for statement in function.body if (name := _target(statement))]
    if not all(isinstance(s, plain) for s in function.body) or len(set(assigned)) < len(assigned):
        return None

    returned: set[str] = set()
    for statement in reversed(function.body):
        if isinstance(statement, ast.Return):
            returned |= _names(statement)
        elif _target(statement) in returned:
            returned |= _names(statement.value)  # type: ignore[attr-defined]

    namespace = dict(wrapper.__globals__)
    kept: set[str] = set()
    body = []
    for statement in function.body:
        name = _target(statement)
        if name and name not in returned and _is_fixed(statement.value, kept):  # type: ignore[attr-defined]
            kept.add(name)
            exec(ast.unparse(statement), namespace)
        elif isinstance(statement, ast.Delete):
            body += [
                f"del {each}" for each in sorted(_names(statement) - kept) if each[:3] != "arg"
            ]
        elif (line := ast.unparse(statement)) != "args.clear()":
            body.append(line)
    exec("\n    ".join(["def call(args):", *body]), namespace)
    return namespace["call"]


def _target(statement: ast.stmt) -> str | None:
    is_simple = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
    return statement.targets[0].id if is_simple else None  # type: ignore[attr-defined]


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _is_fixed(value: ast.expr, kept: set[str]) -> bool:
    match value:
        case ast.Call(ast.Name("empty_strided_cpu"), [shape, *_]):
            return math.prod(ast.literal_eval(shape)) <= _LARGEST_KEPT
        case ast.Name(name) | ast.Call(ast.Name("reinterpret_tensor"), [ast.Name(name), *_]):
            return name in kept
    return False
