"""Checks a config's options against the arguments that a callable accepts."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pyro_devguide.runner.messages import RunError, quoted, suggestion

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


class Keywords:
    """The keyword arguments that some callables accept between them."""

    def __init__(self, *callables: Callable[..., Any]) -> None:
        self.named: dict[str, inspect.Parameter] = {}
        for function in callables:
            function = function.forward if isinstance(function, torch.nn.Module) else function
            listed = inspect.signature(function).parameters.values()
            self.takes_any = any(p.kind is p.VAR_KEYWORD for p in listed)
            by_name = (p for p in listed if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
            self.named = {p.name: p for p in by_name} | self.named

    def require(self, name: str, key: str) -> None:
        """Refuse a name that is not accepted. ``key`` is where the config gives it."""
        if name not in self.named and not self.takes_any:
            hint = suggestion(name, self.named)
            raise RunError(f"{key}: there is no argument {quoted(name)}. {hint}")

    def kind(self, name: str) -> type | None:
        """The plain type that an argument's annotation, or else its default, declares."""
        parameter = self.named.get(name)
        for hint in (parameter.annotation, type(parameter.default)) if parameter else ():
            for kind in (bool, int, float, str):
                if hint in (kind, kind.__name__):
                    return kind
        return None

    def value(self, name: str, value: Any, key: str) -> Any:
        """Read 2 as 2.0, or ``no`` as false, where the argument says so."""
        kind = self.kind(name)
        if kind is float and type(value) is int:
            return float(value)
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        if kind is str or not isinstance(value, str) or value.lower() not in _SWITCHES:
            return value
        if kind is bool:
            return _SWITCHES[value.lower()]
        # As a word, `no` would count as true.
        raise RunError(
            f"{key}.{name}: {quoted(value)} could be a switch or a word. Write true or false, "
            f"or annotate the argument as `{name}: str`."
        )

    def checked(self, options: Mapping[str, Any], key: str) -> dict[str, Any]:
        """A config's options, ready to be passed."""
        for name in options:
            self.require(name, key)
        return {name: self.value(name, value, key) for name, value in options.items()}
