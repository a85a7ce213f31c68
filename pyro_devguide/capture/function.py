"""Batches a function of tensors, for callers that differentiate or vmap it themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture.batch.plan import Plan
from pyro_devguide.capture.ir.tape import ALL_PASSES, Input, Uncapturable, Value
from pyro_devguide.capture.record import noise
from pyro_devguide.capture.record.escapes import running
from pyro_devguide.capture.record.memory import span
from pyro_devguide.capture.record.recorder import Recorder
from pyro_devguide.capture.record.recording import collector_paused
from pyro_devguide.placement.rng import borrowed_generators


@dataclass(frozen=True)
class Batched:
    """A recorded function. Frozen, so that guards do not walk its plan."""

    plan: Plan
    arguments: Sequence[Value]
    outside: Sequence[tuple[Value, Input]]
    noise: Sequence[tuple[Value, tuple]]

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        feed = dict(zip(self.arguments, tensors, strict=True))
        for value, (tensor, part) in self.outside:
            feed[value] = span(tensor if part is None else part(tensor))
        for value, law in self.noise:
            feed[value] = noise.fresh(law, value.shape, value.dtype, value.device)
        return tuple(self.plan.run(feed))


@collector_paused()
def record(function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]) -> Batched:
    recorder = Recorder(ALL_PASSES)
    tensors = [t.detach().contiguous().requires_grad_(t.is_floating_point()) for t in examples]
    arguments = [recorder.memory.admit(t, Input(t), varies=True).base for t in tensors]
    try:
        with borrowed_generators(), running(recorder):
            outputs = function(*tensors)
        recorder.attempt(recorder.finish, outputs)
    finally:
        recorder.memory.undo()
    tape = recorder.tape
    if recorder.failure is not None:
        raise Uncapturable(str(recorder.failure)) from recorder.failure
    if tape.branch_varies:
        raise Uncapturable(f"it branches on a value ({tape.branch})")
    if tape.writes:
        raise Uncapturable("it changes a tensor from outside in place")
    if recorder.hides_gradients and any(window.carries_gradient for window in tape.outputs):
        raise Uncapturable("it has a custom gradient")

    pools, laws = {}, []
    for law, members in noise.pooled(tape):
        pool = Value((sum(value.size for value in members),), members[0].dtype, members[0].device)
        pools[pool] = members
        laws.append((pool, law))
    outside = list(tape.inputs.items())[len(arguments) :]
    plan = Plan(tape.nodes, tape.outputs, pools, ALL_PASSES, _invoke)
    return Batched(plan, arguments, outside, laws)


def _invoke(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if op is torch.ops.aten.binomial.default:  # Under vmap it warns unless its count is batched.
        args = (args[0] + torch.zeros_like(args[1]), *args[1:])
    return op(*args, **kwargs)
