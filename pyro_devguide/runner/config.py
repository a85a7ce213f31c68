"""Reading a config: the file, then ``key=value`` overrides, then validation."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pyro_devguide.runner import safe_yaml
from pyro_devguide.runner.messages import RunError, quoted
from pyro_devguide.runner.schema import Config


def load_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    """Read and validate a config. Relative paths, also in overrides, start at its folder."""
    return validate(read_settings(path, overrides), path)


def read_settings(path: Path, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """A config as plain data, not yet validated."""
    settings = safe_yaml.load(path)
    if not isinstance(settings, dict):
        found = "is empty" if settings is None else "does not hold keys and values"
        raise RunError(f"{path} {found}. `pyro-devguide init` writes a config to start from.")
    settings = overridden(settings, overrides)
    if settings.get("output") is None:
        settings["output"] = f"runs/{path.stem}"
    return settings


def overridden(settings: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """A copy of ``settings`` with each ``key=value`` applied."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise RunError(f"{quoted(override)} is not of the form key=value, as in fit.steps=500.")
        settings = with_value(settings, key, safe_yaml.parse(text, f"the value of {key}"))
    return settings


def with_value(settings: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy of ``settings`` in which a dotted key has a new value."""
    # The keys of a sweep are dotted themselves.
    *parents, last = key.split(".", 1 if key.startswith("sweep.") else safe_yaml.MAX_DEPTH)
    copy = section = dict(settings)
    for depth, name in enumerate(parents):
        child = section.get(name)
        if child is not None and not isinstance(child, dict):
            child = {_short_for(parents[: depth + 1], key): child}
        section[name] = section = dict(child or {})
    section[last] = value
    return copy


def _short_for(section: list[str], key: str) -> str:
    match section:
        case ["data"]:
            return "file"
        case ["data", "columns", _]:
            return "from"
        case ["model" | "guide" | "elbo" | "optimizer"] | ["data", "function"]:
            return "name"
    raise RunError(f"cannot set {key}: {'.'.join(section)} is a single value and has no keys.")


def validate(settings: Mapping[str, Any], path: Path, moved_from: Path | None = None) -> Config:
    """Check plain data against the schema. ``path`` is the config that it came from."""
    context = {"folder": path.parent, "moved_from": moved_from}
    try:
        return Config.model_validate(settings, context=context)
    except ValidationError as error:
        problems = [_describe(problem) for problem in error.errors()[:5]]
        raise RunError("\n".join(f"{path}: {problem}" for problem in problems)) from error


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"the key {key} is required"
    if problem["type"] == "value_error":
        text = str(problem["ctx"]["error"])
    else:
        text = f"{problem['msg'].replace('Input should', 'should')}, not {quoted(problem['input'])}"
    return f"{key}: {text}" if key else text
