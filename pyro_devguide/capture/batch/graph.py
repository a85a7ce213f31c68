"""A tape as batched torch code: tensors in, outputs and a flag of validity out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor
from torch.nn.functional import logsigmoid

from pyro_devguide.capture.batch.inputs import Inputs
from pyro_devguide.capture.batch.plan import BatchPlan
from pyro_devguide.capture.ir.builder import Builder
from pyro_devguide.capture.ir.tape import Passes, Tape, Window
from pyro_devguide.capture.record.operators import can_be_mapped

aten = torch.ops.aten
_CROSS_ENTROPY = aten.binary_cross_entropy_with_logits.default
_PRODUCTS = {getattr(aten, n).default for n in ("mv", "mm", "bmm", "addmm", "addmv", "convolution")}


class Evaluation(NamedTuple):
    """What one run of a batched graph gives.

    ``changes`` pairs tensors with what they should hold from now on, if ``valid``.
    """

    outputs: list[Tensor]
    valid: Tensor
    changes: list[tuple[Tensor, Tensor]]


class BatchedGraph:
    """Autograd and vmap can see through it. It is valid where the tape's assumptions hold."""

    def __init__(self, tape: Tape, inputs: Inputs, outputs: Sequence[Window], passes: Passes):
        self.inputs, self._count = inputs, len(outputs)
        self.written = [i for i, (first, *_) in enumerate(inputs.members) if first in tape.writes]
        builder = Builder(tape, passes)
        rest = [_all_true(builder, outputs[0].value.device if outputs else inputs.values[0].device)]
        for i in self.written:
            pieces = [tape.writes[value] for value in inputs.members[i]]
            rest.append(builder.concat(pieces, inputs.values[i].shape))
        ends = [*outputs, *(window._replace(detached=True) for window in rest)]
        self._plan = BatchPlan(tape.nodes, ends, inputs.pools, passes, _invoke)
        self.size = self._plan.size
        varying = {node.op for node in tape.nodes if any(w.value.varies for w in node.operands)}
        self.can_be_mapped = all(map(can_be_mapped, varying))
        products = (node for node in tape.nodes if node.op in _PRODUCTS)
        self.largest_matrix = max((w.size for node in products for w in node.operands), default=0)
        made = [*(value for node in tape.nodes for value in node.outputs), *tape.noise]
        # About how many numbers a run holds that another run of the same batch cannot share.
        self.elements = 1 + sum(value.size for value in made if value and value.varies)

    def __call__(self, tensors: Sequence[Tensor], recorded_draws: bool = False) -> Evaluation:
        """``tensors`` begin with one for each of ``inputs.values``."""
        feed = dict(zip(self.inputs.values, tensors, strict=False))
        results = self._plan.run(feed, recorded_draws)
        valid, *writes = results[self._count :]
        changes = [(tensors[i], new) for i, new in zip(self.written, writes, strict=True)]
        return Evaluation(results[: self._count], valid, changes)


def _all_true(builder: Builder, device: torch.device) -> Window:
    by_device: dict[torch.device, list[Window]] = {}
    for flag in builder.tape.assumptions:
        by_device.setdefault(flag.value.device, []).append(flag)
    verdict = builder.number(True, torch.bool, device).whole()
    for place, flags in by_device.items():
        held = builder.call(aten.all.default, builder.concat(flags, (len(flags),)), shape=())
        held = held if place == device else builder.converted(held, torch.bool, device).whole()
        verdict = builder.call(aten.logical_and.default, verdict, held, shape=())
    return verdict


def _invoke(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if op is aten.binomial.default:  # Under vmap it warns unless its count is batched.
        args = (args[0] + torch.zeros_like(args[1]), *args[1:])
    elif op is _CROSS_ENTROPY and _is_elementwise(*args[2:]) and is_batchedtensor(args[0]):
        return (1 - args[1]) * args[0] - logsigmoid(args[0])  # vmap's own takes three exponentials.
    return op(*args, **kwargs)


def _is_elementwise(weight: Any = None, pos_weight: Any = None, reduction: int = 1) -> bool:
    return weight is None and pos_weight is None and reduction == 0
