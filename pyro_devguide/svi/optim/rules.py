"""The optimisers that can run inside a graph, each as a formula on flat tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.optim.clipped_adam import ClippedAdam
from pyro.optim.dct_adam import DCTAdam
from torch import Tensor

from pyro_devguide import _pyro

Hyperparameters = Mapping[str, Any]
State = dict[str, Tensor]
_LONGEST_SERIES = 1024  # Past this, matrices cost more than `DCTAdam`'s own transforms.


class Rule(NamedTuple):
    """An optimiser as a formula.

    ``update(value, gradient, state, options, rate, step)`` returns the parameter's new value and
    rebinds the entries of ``state``. ``step`` counts from one.
    """

    update: Callable[[Tensor, Tensor, State, Hyperparameters, Tensor, Tensor], Tensor]
    buffers: Callable[[Hyperparameters], list[str]]
    stored_step: (
        Callable[[int, Tensor, Hyperparameters], Any] | None
    )  # As the optimiser's state has it.
    serves: Callable[[Tensor, Hyperparameters], bool] = lambda parameter, options: True
    series: Callable[[Tensor], tuple | None] = lambda parameter: None  # See `Frequencies`.


def _debiased(beta: float | Tensor, step: Tensor) -> Tensor:
    """``1 - beta**step``, without the cancellation that float32 cannot afford."""
    if isinstance(beta, Tensor):
        return -torch.expm1(step * beta.log())
    return -torch.expm1(step * math.log(beta)) if beta else torch.ones_like(step)


def _average(state: State, name: str, sample: Tensor, beta: Any) -> Tensor:
    weight = (1 - beta).to(sample.dtype) if isinstance(beta, Tensor) else 1 - beta
    state[name] = state[name].lerp(sample, weight)
    return state[name]


def _adam(
    p: Tensor, g: Tensor, state: State, o: Hyperparameters, rate: Tensor, step: Tensor
) -> Tensor:
    g = -g if o["maximize"] else g
    if o["weight_decay"] and o["decoupled_weight_decay"]:
        p = p * (1 - rate * o["weight_decay"])
    elif o["weight_decay"]:
        g = g + o["weight_decay"] * p
    first, second = o["betas"]
    mean = _average(state, "exp_avg", g, first)
    square = _average(state, "exp_avg_sq", g * g, second)
    if o["amsgrad"]:
        square = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
    spread = square.sqrt() * _debiased(second, step).rsqrt() + o["eps"]
    return p - rate / _debiased(first, step) * (mean / spread)


def _clipped_adam(
    p: Tensor, g: Tensor, state: State, o: Hyperparameters, rate: Tensor, step: Tensor
) -> Tensor:
    g = g.clamp(-o["clip_norm"], o["clip_norm"])
    if o.get("weight_decay"):
        g = g + o["weight_decay"] * p
    if frequencies := o.get("frequencies"):
        g = frequencies.widened(g)
    first, second = o["betas"]
    mean = _average(state, "exp_avg", g, first)
    deviation = g - mean if o.get("centered_variance") else g
    spread = _average(state, "exp_avg_sq", deviation * deviation, second).sqrt() + o["eps"]
    direction = frequencies.narrowed(mean / spread) if frequencies else mean / spread
    return p - rate * _debiased(second, step).sqrt() / _debiased(first, step) * direction


def _sgd(
    p: Tensor, g: Tensor, state: State, o: Hyperparameters, rate: Tensor, step: Tensor
) -> Tensor:
    g = -g if o["maximize"] else g
    if o["weight_decay"]:
        g = g + o["weight_decay"] * p
    if "momentum_buffer" in state:
        later = o["momentum"] * state["momentum_buffer"] + (1 - o["dampening"]) * g
        velocity = state["momentum_buffer"] = torch.where(step == 1, g, later)
        g = g + o["momentum"] * velocity if o["nesterov"] else velocity
    return p - rate * g


def _adam_step(step: int, parameter: Tensor, options: Hyperparameters) -> Tensor:
    on_device = options["capturable"] or options["fused"]
    return torch.tensor(float(step), device=parameter.device if on_device else "cpu")


class Frequencies:
    """``DCTAdam``'s maps between a series and its values and frequencies side by side.

    They are linear, and as matrices they compile, which a Fourier transform does not.
    """

    def __init__(self, series: tuple, dtype: torch.dtype, device: torch.device) -> None:
        shape, self._dim = series
        duration = shape[self._dim]
        exact: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
        forth = _pyro.to_frequencies(torch.eye(duration, **exact), -1, duration)
        back = _pyro.from_frequencies(torch.eye(forth.size(1), **exact), -1, duration)
        self._forth, self._back = (m.to(dtype).contiguous().to(device) for m in (forth, back))

    def widened(self, series: Tensor) -> Tensor:
        return self._product(series, self._forth)

    def narrowed(self, both: Tensor) -> Tensor:
        return self._product(both, self._back)

    def _product(self, tensor: Tensor, matrix: Tensor) -> Tensor:
        return (tensor.transpose(self._dim, -1) @ matrix).transpose(self._dim, -1).contiguous()


def _series(parameter: Tensor) -> tuple | None:
    return None if (dim := _pyro.dct_dim(parameter)) is None else (parameter.shape, dim)


def _dct_serves(parameter: Tensor, options: Hyperparameters) -> bool:
    if options["subsample_aware"] and _pyro.subsamples(parameter):
        return False
    dim = _pyro.dct_dim(parameter)
    return dim is None or (parameter.is_contiguous() and parameter.size(dim) <= _LONGEST_SERIES)


_MOMENTS = ["exp_avg", "exp_avg_sq"]
ADAM = Rule(_adam, lambda o: _MOMENTS + ["max_exp_avg_sq"] * o["amsgrad"], _adam_step)
RULES: dict[Any, Rule] = {
    torch.optim.Adam: ADAM,
    torch.optim.AdamW: ADAM,
    ClippedAdam: Rule(_clipped_adam, lambda o: _MOMENTS, lambda step, *_: step),
    DCTAdam: Rule(_clipped_adam, lambda o: _MOMENTS, lambda step, *_: step, _dct_serves, _series),
    torch.optim.SGD: Rule(_sgd, lambda o: ["momentum_buffer"] * bool(o["momentum"]), None),
}


class Segments:
    """Adds up the stretches of a flat tensor, in a fixed order.

    On a GPU ``index_add`` does not, so ranks with equal gradients would drift apart. Stretches
    of about the same size are instead padded into the rows of a table.
    """

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        lengths = np.array(sizes)
        starts, classes = lengths.cumsum() - lengths, np.frexp(lengths)[1]
        self._tables = []
        for members in (classes == each for each in np.unique(classes)):
            columns = np.arange(lengths[members].max())
            inside = columns < lengths[members, None]
            table = np.where(inside, starts[members, None] + columns, lengths.sum())
            self._tables.append(torch.from_numpy(table).to(device))
        rows = classes.argsort(kind="stable").argsort()
        self._rows = torch.from_numpy(rows.repeat(lengths)).to(device)

    def totals(self, terms: Tensor) -> Tensor:
        """For each element, the sum of its stretch."""
        padded = torch.cat([terms, terms.new_zeros(1)])
        return torch.cat([padded[table].sum(1) for table in self._tables])[self._rows]


def clipped(gradient: Tensor, segments: Segments | None, limits: Hyperparameters) -> Tensor:
    """Pyro's ``clip_args``, for one parameter or for those that lie in ``segments``."""
    if "clip_norm" in limits:
        squares = gradient * gradient
        norm = (squares.sum() if segments is None else segments.totals(squares)).sqrt()
        gradient = gradient * (limits["clip_norm"] / (norm + 1e-6)).clamp(max=1.0)
    if "clip_value" in limits:
        gradient = gradient.clamp(-limits["clip_value"], limits["clip_value"])
    return gradient
