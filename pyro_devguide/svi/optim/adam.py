"""Adam for `fit`. Making any of torch's own optimisers imports Dynamo, which takes a second."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.svi.optim.rules import ADAM, RULES

_OPTIONS = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
_SWITCHES = ("amsgrad", "maximize", "decoupled_weight_decay", "capturable", "fused")


class Adam:
    """As much of ``torch.optim.Adam`` as Pyro uses, for one tensor. It stores the same state."""

    def __init__(self, parameters: Sequence[Tensor], lr: float) -> None:
        options = {"params": list(parameters), "lr": lr, **dict.fromkeys(_SWITCHES, False)}
        self.param_groups: list[dict[str, Any]] = [options | _OPTIONS]
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    @torch.no_grad()
    def step(self) -> None:
        (options,) = self.param_groups
        (parameter,) = options["params"]
        if parameter.grad is None:
            return
        state = self.state[parameter]
        for name in ADAM.buffers(options):
            state.setdefault(name, torch.zeros_like(parameter))
        state["step"] = state.get("step", torch.zeros((), device="cpu")) + 1
        precise = torch.promote_types(parameter.dtype, torch.float32)
        count = state["step"].to(precise)
        parameter.copy_(
            ADAM.update(parameter, parameter.grad, state, options, options["lr"], count)
        )

    def state_dict(self) -> dict[str, Any]:
        (options,) = self.param_groups
        state = self.state[options["params"][0]]
        return {"state": {0: state} if state else {}, "param_groups": [{**options, "params": [0]}]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        (options,) = self.param_groups
        (parameter,), options["lr"] = options["params"], saved["param_groups"][0]["lr"]
        moments = saved["state"].get(0, {}).items()
        self.state[parameter] = {
            n: v.clone() if n == "step" else v.to(parameter, copy=True) for n, v in moments
        }


RULES[Adam] = ADAM
