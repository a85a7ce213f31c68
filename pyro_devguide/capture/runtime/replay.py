"""Runs a flat graph operator by operator, on any device and with no compiler."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pyro_devguide.capture.batch.plan import BatchPlan
from pyro_devguide.capture.ir.tape import Tape
from pyro_devguide.capture.runtime.base import Backend
from pyro_devguide.capture.runtime.flat_graph import UNBATCHED

Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Replay(Backend):
    """A flat graph run operator by operator, with no compiler."""

    name, description = "replay", "replayed"

    def __init__(self, tape: Tape) -> None:
        graph = Graph(tape)
        self._run = _replayer(graph.fx, graph.constants)

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._run(tensors)


class Graph(fx.proxy.GraphAppendingTracer):
    """A tape as a torch.fx graph, made by running its plan on proxies."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(fx.Graph())
        self.fx = self.graph
        self.constants: dict[str, Tensor] = {}
        self._nodes: dict[int, fx.Node] = {}
        inputs = {
            value: fx.Proxy(self.fx.placeholder(f"input_{i}"), self)
            for i, value in enumerate(tape.inputs)
        }
        ends, count = [*tape.outputs, *tape.writes.values()], len(tape.outputs)
        results = BatchPlan(tape.nodes, ends, {}, UNBATCHED, self._invoke).run(inputs)
        for value, result in zip(tape.writes, results[count:], strict=True):
            self._invoke(torch.ops.aten.copy_.default, inputs[value], result)
        self.fx.output(self.create_arg(tuple(results[:count])))

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor):
            return super().create_arg(a)
        if id(a) not in self._nodes:
            name = f"constant_{len(self.constants)}"
            self.constants[name] = a
            self._nodes[id(a)] = self.fx.create_node("get_attr", name)
        return self._nodes[id(a)]

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        # torch's own version also records a stack trace and a module scope for every node.
        node = self.fx.create_node(kind, target, self.create_arg(args), self.create_arg(kwargs))
        return fx.Proxy(node, self)

    def _invoke(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.create_proxy("call_function", op, args, kwargs)


def _replayer(graph: fx.Graph, constants: dict[str, Tensor]) -> Runner:
    """Write the graph as a Python function, with each operator bound to a plain name."""
    names: dict[str, Any] = dict(constants)

    def text(item: Any) -> str:
        if isinstance(item, fx.Node):
            return str(item.target) if item.op == "get_attr" else f"_{item.name}"
        if isinstance(item, list | tuple):
            return f"({''.join(text(each) + ', ' for each in item)})"
        if item is None or type(item) in (bool, int):
            return repr(item)
        names[name := f"object_{id(item)}"] = item
        return name

    last_use = {used: node for node in graph.nodes for used in node.all_input_nodes}
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    lines = ["def replay(inputs):", f"{text(inputs)} = inputs"]
    for node in graph.nodes:
        args = [*map(text, node.args), *(f"{k}={text(v)}" for k, v in node.kwargs.items())]
        if node.target is operator.getitem:
            lines.append(f"{text(node)} = {args[0]}[{args[1]}]")
        elif node.op == "call_function":
            lines.append(f"{text(node)} = {text(_fastest(node.target))}({', '.join(args)})")
        elif node.op == "call_method":
            lines.append(f"{text(node)} = {args[0]}.{node.target}({', '.join(args[1:])})")
        elif node.op == "output":
            lines.append(f"return {args[0]}")
            break
        spent = [n for n in node.all_input_nodes if last_use[n] is node and n.op != "get_attr"]
        lines.extend(f"del {text(each)}" for each in spent)
    exec(compile("\n    ".join(lines), "<pyro_devguide replay>", "exec"), names)
    return names["replay"]


# torch's Python functions of these names take the same arguments, at half the cost of a call.
_DIRECT = {
    *("add", "sub", "mul", "div", "neg", "pow", "reciprocal", "sqrt", "abs", "where", "all"),
    *("exp", "expm1", "log", "log1p", "lgamma", "sigmoid", "tanh", "mm", "mv", "addmm", "dot"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
}


def _fastest(target: Any) -> Any:
    if not isinstance(target, torch._ops.OpOverload):
        return target
    direct = target.namespace == "aten" and target._opname in _DIRECT
    return getattr(torch, target._opname) if direct else target._op
