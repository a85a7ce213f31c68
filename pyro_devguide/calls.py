"""Models and guides as callables, and ways to go through the arguments of a call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

Program = Callable[..., Any]
Call = tuple[Sequence[Any], Mapping[str, Any]]
Key = int | str  # An argument's position or keyword.


def map_arguments(change: Callable[[Key, Any], Any], call: Call) -> Call:
    args, kwargs = call
    return [change(*item) for item in enumerate(args)], {k: change(k, v) for k, v in kwargs.items()}


def tensors_among(items: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments or results, which may be in lists."""
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_among(item)
    return found
