"""Decides which nodes run together as one batch, and in which order.

The scheduler always advances the longest remaining chain of dependent nodes, and takes along the
ready nodes that are like it. Independent sites therefore move in step. Behind a recurrence, the
recurrence is the longest chain: it runs first, while all that hangs off it piles up into batches.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

from pyro_devguide.capture.batch import ragged
from pyro_devguide.capture.batch.operands import SMALLEST_BATCH
from pyro_devguide.capture.ir.tape import CONCAT, Node, Value
from pyro_devguide.capture.record.operators import can_be_batched

_PILE = 16  # This many like nodes run at once, even if some could wait for more.
_LARGE_OPERAND = 256  # Elements. Such an operand is not copied for each node that shares it.
_LARGE_RESULT = 1 << 16  # Elements. The arithmetic of such a node dwarfs its overhead.


def batches(
    nodes: Sequence[Node], differentiated: Container[Node | None], homes: Mapping[Any, Value]
) -> list[list[Node]]:
    """Partition ``nodes`` into batches, in an order that can be run.

    ``homes`` maps each pooled input to its pool.
    """
    number = {node: i for i, node in enumerate(nodes)}
    kinds = _kinds(nodes, differentiated)
    consumers: list[list[int]] = [[] for _ in nodes]
    waiting = []
    for i, node in enumerate(nodes):
        producers = {number[w.value.node] for w in node.operands if w.value.node is not None}
        waiting.append(len(producers))
        for producer in producers:
            consumers[producer].append(i)
    height = [0] * len(nodes)
    for i in reversed(range(len(nodes))):
        height[i] = 1 + max((height[c] for c in consumers[i]), default=0)

    agenda: list[tuple[int, int]] = []
    ready: dict[int, set[int]] = defaultdict(set)

    def admit(i: int) -> None:
        heapq.heappush(agenda, (-height[i], i))
        ready[kinds[i]].add(i)

    for i, count in enumerate(waiting):
        if not count:
            admit(i)

    sources: dict[Value | None, Hashable] = dict(homes)
    order: list[list[Node]] = []
    while agenda:
        _, first = heapq.heappop(agenda)
        alike = ready[kinds[first]]
        if first not in alike:
            continue
        chosen = sorted(i for i in alike if len(alike) >= _PILE or height[i] == height[first])
        alike.difference_update(chosen)
        for batch in _by_source([nodes[i] for i in chosen], sources):
            for node in batch if len(batch) > 1 else ():
                sources.update((value, (len(order), k)) for k, value in enumerate(node.outputs))
            order.append(batch)
        for i in chosen:
            for consumer in consumers[i]:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    admit(consumer)
    return order


def _kinds(nodes: Sequence[Node], differentiated: Container[Node | None]) -> list[int]:
    """Number the nodes so that those that one call can serve get the same number."""
    readers = Counter((id(node.op), w) for node in nodes for w in node.operands if w.shape)
    numbers: dict[Hashable, int] = {}
    kinds, families = [], ragged.families(nodes)
    for node in nodes:
        if node in families:
            kinds.append(numbers.setdefault((families[node], node in differentiated), len(numbers)))
            continue
        results = tuple(v and (v.shape, v.dtype, v.device) for v in node.outputs)
        operands = tuple(
            w
            if w.shape and readers[id(node.op), w] >= SMALLEST_BATCH and w.size >= _LARGE_OPERAND
            else (w.shape, w.value.dtype, w.value.device)
            for w in (() if node.op is CONCAT else node.operands)
        )
        large = any(v is not None and v.size >= _LARGE_RESULT for v in node.outputs)
        alone = large or not can_be_batched(node.op)
        kind = (id(node.op), node.args, node.kwargs, node.orders, node in differentiated)
        kinds.append(numbers.setdefault(node if alone else (kind, operands, results), len(numbers)))
    return kinds


def _by_source(nodes: list[Node], sources: dict[Value | None, Hashable]) -> list[list[Node]]:
    """Split like nodes by the batches that feed them.

    Two lines of a loop may call the same operator. Kept apart, each reads its operands whole,
    with no copy. Small parts stay together, so that fragments join up again.
    """
    if len(nodes) < SMALLEST_BATCH or (len(nodes) < _PILE and _only_copies(nodes[0], sources)):
        return [[node] for node in nodes]
    keys = [
        () if node.op is CONCAT else tuple(sources.get(w.value) for w in node.operands)
        for node in nodes
    ]
    sizes = Counter(keys)
    least = max(SMALLEST_BATCH, len(nodes) // 8)
    parts: dict[Hashable, list[Node]] = defaultdict(list)
    for node, key in zip(nodes, keys, strict=True):
        parts[key if sizes[key] >= least else None].append(node)
    rest = parts.pop(None) if 0 < len(parts.get(None, ())) < SMALLEST_BATCH else []
    return [*parts.values(), *([node] for node in rest)]


def _only_copies(node: Node, sources: Container[Value | None]) -> bool:
    """Whether it reduces a large operand to a number, which is less work than stacking that."""
    return all(value is None or not value.shape for value in node.outputs) and any(
        w.size >= _LARGE_OPERAND and w.value not in sources for w in node.operands
    )
