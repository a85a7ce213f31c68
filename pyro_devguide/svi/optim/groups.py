"""Parameters whose optimisers agree in every setting, so that one formula updates them all."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from pyro_devguide.capture.batch.inputs import MANY_TENSORS, SMALL_TENSOR, Bundle
from pyro_devguide.capture.record.memory import span
from pyro_devguide.svi.optim.rules import RULES, Frequencies, Rule, Segments, clipped

_LARGEST_BLOCK = 64  # Parameters: those of a recurrent network with eight layers in each direction.
_pools: WeakSet[torch.UntypedStorage] = WeakSet()


class OptimiserSettings(NamedTuple):
    """What one parameter's optimiser says. A graph can follow all but what is ``fixed``."""

    fixed: tuple
    rate: float
    momentum: float | None  # Only under a scheduler, which may cycle it.
    step: int

    @classmethod
    def of(
        cls, parameter: Tensor, optimizer: Any, limits: dict, is_scheduled: bool
    ) -> OptimiserSettings:
        (group,), state = optimizer.param_groups, optimizer.state.get(parameter, {})
        options, rate, momentum = _split(group, is_scheduled)
        step = int(state.get("step", state.get("momentum_buffer") is not None))
        place = parameter.dtype, parameter.device
        series = RULES[type(optimizer)].series(parameter)
        return cls((options, tuple(limits.items()), place, series), rate, momentum, step)


def _split(group: dict, is_scheduled: bool) -> tuple[tuple, float, float | None]:
    """The fixed options, the rate and the momentum."""
    options: dict[str, Any]
    options = {k: tuple(v) if isinstance(v, list) else v for k, v in group.items() if k != "params"}
    momentum = None
    if is_scheduled and "betas" in options:
        momentum, options["betas"] = options["betas"][0], options["betas"][1:]
    elif is_scheduled and options.get("momentum"):
        momentum, options["momentum"] = options["momentum"], True
    rate = options.pop("lr")
    return tuple(options.items()), rate, momentum


class Account(NamedTuple):
    """The dicts from which one parameter's rate and state were taken."""

    group: dict
    state: dict


class ParameterGroup:
    """Many small parameters become views of one flat tensor, and their optimiser state too."""

    def __init__(
        self,
        rule: Rule,
        settings: OptimiserSettings,
        parameters: Sequence[Tensor],
        is_scheduled: bool,
    ) -> None:
        self.rule, self.settings, self.parameters = rule, settings, parameters
        options, limits, (dtype, device), series = settings.fixed
        self.options, self._limits = dict(options), dict(limits)
        self.decay: float = self.options.get("lrd", 1.0)
        self._is_scheduled = is_scheduled
        self._frequencies = Frequencies(series, dtype, device) if series else None

        small = [] if series else _to_pool(parameters)
        self._pooled = set(small)
        self.bundles = [Bundle([p], span(p.detach())) for p in parameters if p not in self._pooled]
        if small:
            self.bundles.append(Bundle(small, small[0].new_empty(sum(p.numel() for p in small))))
            _pools.add(self.bundles[-1].memory.untyped_storage())
        widen = self._frequencies.widened if self._frequencies else lambda memory: memory
        self._buffers = [
            {name: torch.zeros_like(widen(bundle.memory)) for name in rule.buffers(self.options)}
            for bundle in self.bundles
        ]
        self._views = {
            p: (
                _part(memory, p, start),
                buffers if series else {k: _part(b, p, start) for k, b in buffers.items()},
            )
            for (members, memory), buffers in zip(self.bundles, self._buffers, strict=True)
            for p, start in _laid_out(members)
        }
        sizes = [p.numel() for p in small]
        self._segments = Segments(sizes, device) if small and "clip_norm" in self._limits else None
        wide = torch.promote_types(dtype, torch.float32)
        self._rate, self._momentum = (torch.zeros((), dtype=wide, device=device) for _ in "ab")
        if settings.momentum is not None and "betas" in self.options:
            self.options["betas"] = self._momentum, *self.options["betas"]
        elif settings.momentum is not None:
            self.options["momentum"] = self._momentum
        if self._frequencies:
            self.options["frequencies"] = self._frequencies
        self._step, self._first = (torch.zeros((), dtype=torch.int64, device=device) for _ in "ab")

    @property
    def state(self) -> list[Tensor]:
        buffers = (buffer for each in self._buffers for buffer in each.values())
        return [self._rate, self._momentum, self._step, self._first, *buffers]

    def load(self, settings: OptimiserSettings, optimizers: dict) -> bool:
        """Take over from the optimisers. False if a parameter no longer fits its place."""
        self.settings = settings
        self._rate.fill_(settings.rate)
        self._momentum.fill_(settings.momentum or 0)
        self._step.fill_(settings.step)
        self._first.fill_(settings.step)
        for p, (view, buffers) in self._views.items():
            if (p.shape, p.stride()) != (view.shape, view.stride()):
                return False
            if p.data_ptr() != view.data_ptr():
                if p not in self._pooled:
                    return False
                p.data = view.copy_(p.detach())
            state = optimizers[p].state[p] if settings.step else {}
            for name, buffer in buffers.items():
                if name not in state:
                    buffer.zero_()
                elif state[name] is not buffer:
                    state[name] = buffer.copy_(state[name])
        return True

    def take_up(self, group: dict) -> bool:
        """Follow the options that a scheduler has set. False if it has set others too."""
        options, rate, momentum = _split(group, is_scheduled=True)
        if options != self.settings.fixed[0]:
            return False
        if rate != self.settings.rate:
            self._rate.fill_(rate)
        if momentum != self.settings.momentum:
            self._momentum.fill_(momentum or 0)
        self.settings = self.settings._replace(rate=rate, momentum=momentum)
        return True

    def store(self, accounts: dict[Tensor, Account]) -> None:
        """Hand the count of steps, and the rate if it decays, back to the optimisers."""
        step = int(self._step)
        if step == self.settings.step:
            return
        rate = self.settings.rate * self.decay ** (step - self.settings.step)
        for p, (_, buffers) in self._views.items():
            group, state = accounts[p]
            if not self._is_scheduled:
                group["lr"] = rate
            state.update(buffers)
            if self.rule.stored_step:
                state["step"] = self.rule.stored_step(step, p, self.options)

    def changes(self, gradients: Iterator[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        step, rate = self._step + 1, self._rate
        yield self._step, step
        if self._is_scheduled:  # Earlier steps' decay is in the rate that it was given.
            rate = rate * self.decay
        elif self.decay != 1:
            rate = rate * ((step - self._first).to(rate) * math.log(self.decay)).exp()
        for (members, memory), buffers in zip(self.bundles, self._buffers, strict=True):
            segments = self._segments if len(members) > 1 else None
            gradient = clipped(next(gradients), segments, self._limits)
            state = dict(buffers)
            new = self.rule.update(memory, gradient, state, self.options, rate, step.to(rate))
            yield memory, new.to(memory.dtype)
            yield from ((buffer, state[name].to(buffer.dtype)) for name, buffer in buffers.items())


def _to_pool(parameters: Sequence[Tensor]) -> list[Tensor]:
    """The small ones, if they are many. Weights that cuDNN has packed into a block must stay."""
    sharing = Counter(p.untyped_storage() for p in parameters)
    blocks = {s for s, count in sharing.items() if 1 < count <= _LARGEST_BLOCK and s not in _pools}
    small = [p for p in parameters if p.numel() <= SMALL_TENSOR and p.is_contiguous()]
    small = [p for p in small if p.untyped_storage() not in blocks]
    return small if len(small) > MANY_TENSORS else []


def _laid_out(members: Sequence[Tensor]) -> Iterator[tuple[Tensor, int]]:
    start = 0
    for member in members:
        yield member, start
        start += member.numel()


def _part(memory: Tensor, like: Tensor, start: int) -> Tensor:
    return memory.as_strided(like.shape, like.stride(), memory.storage_offset() + start)
