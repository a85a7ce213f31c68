"""Finds the random numbers that can be drawn before a graph runs, and reuses them in a rerun."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import chain
from operator import mul
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from pyro_devguide import rng
from pyro_devguide.capture.ir.tape import Tape, Value
from pyro_devguide.capture.record import streams

aten = torch.ops.aten
_CHEAP_PERMUTATION = 2000  # Items.
MOST_CLOCKS = 4096  # Trials times categories, for a multinomial that is made from noise.

Held = Mapping[int, tuple[tuple, Tensor]]
"""Noise that must not be drawn afresh: its law and values, by its place among a run's draws."""


class Interceptor(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def _in_place(op: Any) -> Callable[[tuple], tuple]:
    return lambda args: (op, *args[1:])


def _permutation(out: Tensor, size: int) -> None:
    """Fill each row with the start of a random permutation of ``size`` items."""
    for row in [out] if out.dim() == 1 else out:
        if len(row) == size:
            row.copy_(torch.randperm(size, device=out.device))
            continue
        distinct: dict[int, None] = {}
        while len(distinct) < len(row):
            distinct |= dict.fromkeys(torch.randint(size, (len(row) + 8,), device="cpu").tolist())
        row.copy_(torch.from_numpy(np.fromiter(distinct, np.int64, len(row))))


def shorten_permutations(tape: Tape) -> None:
    """Draw only the start that is used, so that a subsample's cost does not grow with the data."""
    used = {v: 1 for v, noise in tape.noise.items() if noise.law[0] is _permutation}
    ends = [*tape.outputs, *tape.kept, *tape.writes.values(), *tape.assumptions] if used else []
    for window in chain(ends, *(node.operands for node in tape.nodes if used)):
        if window.value in used:
            last = window.offset + sum(map(mul, window.strides, (n - 1 for n in window.shape)))
            used[window.value] = max(used[window.value], last + 1)
    for value, count in used.items():
        if value.device.type == "cpu" and value.size > _CHEAP_PERMUTATION + 20 * count:
            value.shape, value._whole = (count,), None
            tape.noise[value] = tape.noise[value]._replace(drawn=tape.noise[value].drawn[:count])


# Each maps an operator's arguments to ``(fill, *numbers)``; ``fill(out, *numbers)`` draws again.
LAWS: dict[Any, Callable[[tuple], tuple]] = {
    aten.randn.default: lambda args: (Tensor.normal_,),
    aten.randn_like.default: lambda args: (Tensor.normal_,),
    aten.rand.default: lambda args: (Tensor.uniform_,),
    aten.rand_like.default: lambda args: (Tensor.uniform_,),
    aten.randint.default: lambda args: (Tensor.random_, 0, args[0]),
    aten.randint.low: lambda args: (Tensor.random_, *args[:2]),
    aten.randperm.default: lambda args: (_permutation, args[0]),
    aten.normal.float_float: lambda args: (Tensor.normal_, *args[:2]),
    aten.bernoulli_.float: _in_place(Tensor.bernoulli_),
    getattr(aten.random_, "from"): _in_place(Tensor.random_),
    aten.random_.to: _in_place(Tensor.random_),
    **{
        getattr(aten, name).default: _in_place(getattr(Tensor, name))
        for name in ("normal_", "uniform_", "exponential_", "cauchy_", "log_normal_", "geometric_")
    },
}


def pooled(tape: Tape) -> list[tuple[tuple, list[Value]]]:
    """Each law with the noise that one long draw from it can serve."""
    pools: dict[Any, tuple[tuple, list[Value]]] = {}
    for value, (law, _, stream) in tape.noise.items():
        key = value if law[0] is _permutation else (law, value.dtype, value.device, stream)
        pools.setdefault(key, (streams.within(stream, law), []))[1].append(value)
    return list(pools.values())


def rows(law: tuple, count: int, pool: Value) -> Tensor:
    """``count`` new draws of a pool of noise."""
    fill, *numbers = law
    out = torch.empty((count, pool.size), dtype=pool.dtype, device=pool.device)
    fill(out, *numbers)
    return out


def _bernoulli(probs: Tensor) -> Tensor:
    wide = torch.promote_types(probs.dtype, torch.float32)
    return (torch.rand(probs.shape, dtype=wide, device=probs.device) < probs).to(probs.dtype)


def _normal(mean: Tensor | float, std: Tensor | float = 1.0) -> Tensor:
    return mean + std * torch.randn_like(torch.as_tensor(mean + std))


def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor | None:
    if count > 1 and (not replacement or count * weights.size(-1) > MOST_CLOCKS):
        return None
    wide = torch.promote_types(weights.dtype, torch.float32)
    shape = (*weights.shape[:-1], count, weights.size(-1))
    # The first of several exponential clocks to ring is chosen in proportion to its rate.
    waits = weights.new_empty(shape, dtype=wide).exponential_()
    return (weights.unsqueeze(-2) / waits.clamp_min(torch.finfo(wide).tiny)).argmax(-1)


# Draws as arithmetic on noise, which batches and compiles. None means "not this call".
REPARAMETERISED: dict[Any, Callable[..., Tensor | None]] = {
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli_.Tensor: lambda out, probs: out.copy_(_bernoulli(probs.expand_as(out))),
    aten.multinomial.default: _multinomial,
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
}


def reparameterised(mode: TorchDispatchMode, op: Any, args: tuple, kwargs: dict) -> Tensor | None:
    """Make a draw from plain noise, under ``mode``; None where it has to stay as it is."""
    if op not in REPARAMETERISED or kwargs.get("generator") is not None:
        return None
    with mode, torch.no_grad():
        return REPARAMETERISED[op](*args)


class Redraw(Interceptor):
    """Runs a function on noise that a graph has already seen.

    Were a step that took another branch to draw afresh, that branch would be taken too seldom.
    Noise is independent of all that came before it, so it stays valid past the fork.
    """

    def __init__(self, held: Held) -> None:
        super().__init__()
        self._held, self._last, self._drawn = held, max(held, default=-1), 0

    def __exit__(self, *error: Any) -> None:
        if _get_current_dispatch_mode() is self:
            super().__exit__(*error)

    def leave_if_spent(self) -> None:
        """End the block early, since a mode slows every operator."""
        if self._drawn > self._last:
            self.__exit__(None, None, None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = reparameterised(self, op, args, kwargs or {})
        if result is None:
            result = op(*args, **(kwargs or {}))
        if op in LAWS and result.numel():
            law, old = self._held.get(self._drawn, (None, result))
            self._drawn += 1
            if law == LAWS[op](args) and old.dtype == result.dtype:
                if law[0] is _permutation and len(old) < len(result):  # Only its start was drawn.
                    old = torch.cat([old, result[~torch.isin(result, old)]])
                if old.shape == result.shape:
                    result.copy_(old)
        return result


class SeedingWatch:
    """Notices when something other than a draw moves torch's generators."""

    def __init__(self) -> None:
        self._position, self._jumped, self._sharded = rng.position(), False, False
        rng.Loans.returned_at = b""

    def draw(self, op: Any, args: tuple, kwargs: dict) -> Any:
        self._sharded |= streams.current.get() is not None  # Its streams take turns.
        self.has_jumped()
        result = op(*args, **kwargs)
        self._position = rng.position()
        return result

    def has_jumped(self) -> bool:
        self._jumped = self._jumped or rng.position() not in (self._position, rng.Loans.returned_at)
        return self._jumped and not self._sharded
