"""Models and guides as callables, and ways to go through the arguments of a call."""

import difflib
import inspect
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


def refuse_keywords(function: Callable[..., Any], keywords: Iterable[str]) -> None:
    """For a function that takes its model's keyword arguments in ``kwargs``."""
    for name in keywords:
        options = difflib.get_close_matches(name, inspect.signature(function).parameters, 1, 0.8)
        raise TypeError(
            f"{function.__name__}() has no option {name!r}. "
            + "".join(f"Did you mean {option!r}? " for option in options)
            + f"To pass it to the model, write kwargs={{{name!r}: ...}}."
        )
