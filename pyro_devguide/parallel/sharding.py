"""A model and guide that run on this rank's rows, whatever they are called with."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.calls import Call, Key, Program
from pyro_devguide.parallel.draws import RankGenerators
from pyro_devguide.parallel.team import Team
from pyro_devguide.parallel.trial import RankPlan, Trial
from pyro_devguide.placement.place import map_tensors

_MOST_PLANS = 256


@dataclass(frozen=True, eq=False)
class Sharding:
    """Keeps a plan for each form of the arguments. Frozen, so that guards do not enter it.

    ``row_args`` are the arguments that may have one entry a row; by default, all.
    """

    plate: str
    team: Team
    row_args: Collection[Key] | None
    draws: RankGenerators
    _plans: dict[Hashable, RankPlan] = field(default_factory=dict)
    _wrappers: dict[str, functools.partial] = field(default_factory=dict)

    @classmethod
    def of(cls, plate: str | None, row_args: Collection[Key] | None = None) -> Sharding | None:
        """Join the job. None if there is no plate to shard, or no other rank to share it with."""
        if plate is None:
            return None
        if not isinstance(plate, str):
            raise TypeError(f"shard must be the name of a plate, not {plate!r}.")
        team = Team.join()
        return cls(plate, team, row_args, RankGenerators(team)) if team.size > 1 else None

    def __reduce__(self) -> tuple:
        return Sharding.of, (self.plate, self.row_args)

    def begin(self, model: Program, guide: Program, call: Call) -> dict[str, Tensor]:
        """Make sure that all ranks have the same data, and plan. Returns the parameters."""
        self.check_same(call)
        with self.team.together():
            return self._try(model, guide, call).parameters

    def plan(self, model: Program, guide: Program, call: Call) -> RankPlan:
        """The plan for a call. Arguments of a new form cost a trial, but no talk."""
        form = _form(call)
        if form not in self._plans:
            self._try(model, guide, call)
        return self._plans[form]

    def wrap(self, model: Program, guide: Program) -> tuple[Program, Program]:
        """Programs that run on this rank's rows, for calls that have a `plan`."""
        # ELBOs remember what they learn of a program, so the wrappers must stay the same objects.
        for role, program in (("model", model), ("guide", guide)):
            if role not in self._wrappers or self._wrappers[role].args[1] is not program:
                # Pyro finds a GuideMessenger by unwrapping partials to their second argument.
                self._wrappers[role] = functools.partial(_run, (self, role), program)
        return self._wrappers["model"], self._wrappers["guide"]

    def check_same(self, call: Call) -> None:
        """Data that a script has divided already would be divided again, and most of it lost."""
        mine: list[tuple] = []
        map_tensors(lambda tensor: mine.append(_summary(tensor)) or tensor, call)  # type: ignore[func-returns-value]
        summaries = self.team.gather(mine)
        for rank, summary in enumerate(summaries):
            if len(summary) != len(summaries[0]) or not all(map(_alike, summary, summaries[0])):
                raise ValueError(
                    f"Ranks 0 and {rank} were given different data. Pass every rank the same "
                    f"arguments, with all their rows: shard={self.plate!r} divides them. Use no "
                    "DistributedSampler, and seed any shuffling or simulation alike."
                )

    def _try(self, model: Program, guide: Program, call: Call) -> Trial:
        trial = Trial(model, guide, call, self.plate)
        if not self._plans:
            self.draws.devices = [device for device in trial.devices if device.type != "cpu"]
        elif len(self._plans) == _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        self._plans[_form(call)] = trial.plan(self.team, self.row_args, RankGenerators(self.team))
        return trial


def _run(subject: tuple[Sharding, str], program: Program, /, *args: Any, **kwargs: Any) -> Any:
    (sharding, role), call = subject, (args, kwargs)
    plan = sharding._plans[_form(call)]
    if plan.mask is not None:
        return plan.share.run_masked(program, call, sharding.draws, plan.mask)
    cut = plan.share.cut(call, sharding.row_args if role in plan.cut else ())
    return plan.share.run(program, cut, sharding.draws)


def _form(item: Any) -> Hashable:
    """What a plate's size can follow from. A float and a tensor that stands for it are alike."""
    if isinstance(item, Tensor):
        return item.shape if item.dim() else None
    if isinstance(item, list | tuple):
        return tuple(map(_form, item))
    if isinstance(item, Mapping):
        return frozenset((key, _form(value)) for key, value in item.items())
    return item if isinstance(item, int | str) else None


def _summary(tensor: Tensor) -> tuple[tuple[int, ...], float, float]:
    """The shape, a sum that depends on the order of the entries, and the size of its terms."""
    values = (
        tensor if tensor.layout is torch.strided else tensor.to_sparse_coo().coalesce().values()
    )
    values = values.detach().reshape(-1)
    values = values[:: 1 + len(values) // 2**16].cpu()
    values = (values.real if values.is_complex() else values).double().nan_to_num(0.0, 0.0, 0.0)
    terms = values * torch.arange(1, len(values) + 1, device="cpu").double().sin()
    return tuple(tensor.shape), float(terms.sum()), float(terms.norm())


def _alike(one: tuple, other: tuple) -> bool:
    return one[0] == other[0] and abs(one[1] - other[1]) <= 1e-4 * one[2]
