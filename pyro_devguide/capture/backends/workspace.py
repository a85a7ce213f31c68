"""Allocates a compiled graph's work buffers once, rather than at every call.

Inductor's Python wrapper creates each intermediate tensor anew. For a small model that takes
twenty times as long as the kernel, and a large buffer comes back from the system page by page.
The wrapper is straight-line code, so the statements that depend on no input and reach no output
can simply be run ahead.
"""

from __future__ import annotations

import ast
import inspect
import math
import textwrap
from collections.abc import Callable

from pyro_devguide.capture.backends.program import Runner

_SMALL = 1 << 18  # Elements. Such a buffer is always kept.
_LARGE_IN_ALL = 1 << 23  # Elements. Further large buffers are freed between uses.


def with_workspace(wrapper: Callable) -> Runner | None:
    """``wrapper`` with its allocations hoisted; None unless it is plain code for the CPU."""
    (function,) = ast.parse(textwrap.dedent(inspect.getsource(wrapper))).body
    plain = (ast.Assign, ast.Expr, ast.Delete, ast.Return)
    if not isinstance(function, ast.FunctionDef) or function.name != "call":
        return None
    assignments = [(name, s) for s in function.body if (name := _target(s))]
    values = {name: s.value for name, s in assignments if isinstance(s, ast.Assign)}
    if not all(isinstance(s, plain) for s in function.body) or len(values) < len(assignments):
        return None

    kept = _fixed(values, _names(function.body[-1]))
    namespace, body = dict(wrapper.__globals__), []
    for statement in function.body:
        if _target(statement) in kept:
            exec(ast.unparse(statement), namespace)
        elif isinstance(statement, ast.Delete):
            body += [
                f"del {each}" for each in sorted(_names(statement) - kept) if each[:3] != "arg"
            ]
        elif (line := ast.unparse(statement)) != "args.clear()":
            body.append(line)
    exec("\n    ".join(["def call(args):", *body]), namespace)
    return namespace["call"]


def _fixed(values: dict[str, ast.expr], returned: set[str]) -> set[str]:
    """The buffers to keep, and their views. What a call returns must be its own."""
    for name in reversed(values):
        if name in returned:
            returned |= _names(values[name])
    kept: set[str] = set()
    room = _LARGE_IN_ALL
    for name, value in values.items():
        match None if name in returned else value:
            case ast.Call(ast.Name("empty_strided_cpu"), [shape, *_]):
                size = math.prod(ast.literal_eval(shape))
                if size <= max(_SMALL, room):
                    kept.add(name)
                    room -= size if size > _SMALL else 0
            case ast.Name(base) | ast.Call(ast.Name("reinterpret_tensor"), [ast.Name(base), *_]):
                if base in kept:
                    kept.add(name)
    return kept


def _target(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign([ast.Name(name), *_]):
            return name
    return None


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
