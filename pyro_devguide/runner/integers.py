"""Finding out which columns of whole numbers a model needs as integers.

A file does not say whether 0, 1, 2 are measurements or indices, and torch takes neither for the
other: ``x @ w`` and a Bernoulli's value must be floats, and ``effect[group]`` needs integers.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pyro_devguide.calls import tensors_among
from pyro_devguide.runner.messages import quoted

COUNT_FROM_ZERO = (
    "If a column counts from 1, subtract 1 in the model, or give it `type: category` in "
    "data.columns."
)


def integer_candidates(
    run: Callable[[], object], floats: Mapping[str, torch.Tensor], exact: Mapping[str, torch.Tensor]
) -> list[frozenset[str]]:
    """Run a model on ``floats``, and propose which to replace by ``exact``'s, likeliest first."""
    probe = _Probe(floats, exact)
    # Any other fault shows when the caller runs the model itself.
    with suppress(Exception), probe:
        run()
    flags = {name for name, tensor in exact.items() if tensor.dtype == torch.bool}
    doubtful = sorted((probe.escaped | flags) - probe.needed)
    additions = [[], *([name] for name in doubtful), doubtful]
    return list(dict.fromkeys(frozenset([*probe.needed, *names]) for names in additions))


def is_out_of_range(error: Exception) -> bool:
    """Whether an operator took an index for what it is, but found no such entry."""
    return bool(
        re.search("(?<!Dimension )out of (bounds|range)|smaller than num_classes", str(error))
    )


def describe_ranges(indices: Mapping[str, torch.Tensor]) -> str:
    """The range of each column that may be to blame for an index out of range."""
    ends = {name: (int(v.min()), int(v.max())) for name, v in indices.items() if v.numel()}
    ends = {name: end for name, end in ends.items() if end[0] > 0} or ends
    spans = (f"{quoted(name)} runs from {low:,} to {high:,}" for name, (low, high) in ends.items())
    return f"{', '.join(spans)}. Indices start at 0. {COUNT_FROM_ZERO}"


class _Probe(TorchFunctionMode):
    """Follows the columns through a model, and retries an operator that rejects them."""

    def __init__(
        self, floats: Mapping[str, torch.Tensor], exact: Mapping[str, torch.Tensor]
    ) -> None:
        self.dtypes = {name: tensor.dtype for name, tensor in exact.items()}
        self.origins = WeakIdKeyDictionary({floats[name]: {name} for name in exact})
        self.needed: set[str] = set()
        # Read into Python, where they may size a plate or index a list, out of our sight.
        self.escaped: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        inputs = [args, list((kwargs or {}).values())]
        floats = [tensor for tensor in tensors_among([inputs]) if tensor.is_floating_point()]
        followed = [tensor for tensor in floats if tensor in self.origins]
        if followed and func in (torch.Tensor.item, torch.Tensor.tolist):
            self.escaped |= self.origins[args[0]]
            return func(args[0].long() if torch.equal(args[0], args[0].round()) else args[0])
        try:
            result = func(*args, **kwargs or {})
        except (RuntimeError, IndexError, TypeError):
            # As few as possible: in x[group], x may hold whole numbers too.
            for chosen in [*([tensor] for tensor in reversed(followed)), followed[1:], followed]:
                try:
                    new_args, values = self._converted(inputs, chosen)
                    result = func(*new_args, **dict(zip(kwargs or {}, values, strict=True)))
                    break
                except (RuntimeError, IndexError, TypeError) as error:
                    if is_out_of_range(error):  # Integers are right, but not these.
                        self.needed.update(*(self.origins[tensor] for tensor in chosen))
                        raise
            else:
                raise
            self.needed.update(*(self.origins[tensor] for tensor in chosen))
            floats = [tensor for tensor in floats if all(tensor is not c for c in chosen)]
        if floats and all(tensor in self.origins for tensor in floats):
            origins = set().union(*(self.origins[tensor] for tensor in floats))
            self.origins.update(dict.fromkeys(tensors_among([result]), origins))
        return result

    def _converted(self, value: Any, chosen: list[torch.Tensor]) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._converted(item, chosen) for item in value)
        if any(value is tensor for tensor in chosen):
            flags = all(self.dtypes[name] == torch.bool for name in self.origins[value])
            return value.bool() if flags else value.long()
        return value
