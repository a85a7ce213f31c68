"""A fit's optimiser, and its learning rates."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from pyro.optim import PyroOptim
from pyro.params.param_store import normalize_param_name
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.svi.optim.adam import Adam


def network_rates(parameters: Mapping[str, Tensor]) -> dict[str, float]:
    """Rates for the parameters of neural networks, which a large step would wreck.

    A layer is known by its ``weight`` matrix, and the more inputs it has the lower its rate.
    """
    layers = {}
    for name, tensor in parameters.items():
        layer, _, field = normalize_param_name(name).rpartition(".")
        if layer and field.startswith("weight") and tensor.dim() > 1:
            layers[layer] = max(0.02 / math.sqrt(tensor[0].numel() or 1), 0.001)
    owners = {name: normalize_param_name(name).rpartition(".")[0] for name in parameters}
    return {name: layers[layer] for name, layer in owners.items() if layer in layers}


class Optimiser:
    """Adam with adaptive rates, or the user's optimiser, whose rates are left alone.

    Tensors that start with one rate go on sharing it, which keeps their update one operation.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], rates: Mapping[str, float], given: PyroOptim | None
    ) -> None:
        self.parameters, self.adaptive = parameters, given is None
        self.networks = network_rates(parameters)
        self.rates = {**rates, **self.networks}
        self.boosts = dict.fromkeys(parameters, 1.0)
        first = {normalize_param_name(name): rate for name, rate in self.rates.items()}
        self.optim = given or PyroOptim(Adam, functools.partial(_first_options, first))

    def adapt(self, factor: float, speeds: Mapping[str, float]) -> None:
        """Scale the rates by ``factor``, and speed up tensors that still have far to go.

        ``speeds`` holds tensors' largest recent movement per step. Adam moves by about its rate at
        most, so a tensor that keeps near that limit is held back by it.
        """
        options = self._options()
        hurried = {
            self.rates[name]
            for name in options.keys() & speeds.keys() - self.networks.keys()
            if speeds[name] > 0.5 * options[name]["lr"]
        }
        for name, group in options.items():
            change = 3.0 if self.rates[name] in hurried else 0.3
            self.boosts[name] = max(1.0, self.boosts[name] * change)
            group["lr"] = factor * self.rates[name] * self.boosts[name]

    @property
    def boosted(self) -> bool:
        return max(self.boosts.values(), default=1.0) > 1

    def forget(self) -> None:
        """Drop Adam's memory of gradients, which would stall it long after they have shrunk."""
        for name in self._options():
            tensor = self.parameters[name]
            for moment in self.optim.optim_objs[tensor].state[tensor].values():
                moment.zero_()

    def restart(self) -> None:
        """Go back to the first rates, with no memory. The user's own optimiser is left alone."""
        if self.adaptive:
            self.optim.optim_objs.clear()
            self.optim.set_state({})
            self.boosts = dict.fromkeys(self.parameters, 1.0)

    def state_dict(self) -> dict[str, Any]:
        states = {**_pyro.waiting_states(self.optim), **self.optim.get_state()}
        mine = {name: state for name, state in states.items() if name in self.parameters}
        return {"states": mine, "rates": self.rates, "boosts": self.boosts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for tensor in self.parameters.values():
            self.optim.optim_objs.pop(tensor, None)
        self.optim.set_state(state["states"])
        self.rates, self.boosts = dict(state["rates"]), dict(state["boosts"])

    def _options(self) -> dict[str, dict[str, Any]]:
        optimisers = self.optim.optim_objs if self.adaptive else {}
        return {
            name: optimisers[tensor].param_groups[0]
            for name, tensor in self.parameters.items()
            if tensor in optimisers
        }


def _first_options(rates: Mapping[str, float], name: str) -> dict[str, float]:
    return {"lr": rates.get(name, 0.01)}
