"""From the names in a config to a device, a model, a guide, an ELBO and an optimiser."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pyro.optim
import torch

from pyro_devguide import elbo, guides
from pyro_devguide.errors import first_line
from pyro_devguide.runner import usercode
from pyro_devguide.runner.messages import RunError, quoted, suggestion
from pyro_devguide.runner.parameters import Keywords
from pyro_devguide.runner.schema import Component
from pyro_devguide.runner.usercode import blamed_on


def choose_device(name: str, dtype: torch.dtype) -> torch.device:
    """The named device, once it has shown that it can hold a number."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        sample = torch.ones(1, device=name, dtype=dtype)
        sample.item()
    except Exception as error:  # Each backend has its own way to say that it is absent.
        present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        reason = first_line(error).partition(". ")[0][:120]
        raise RunError(
            f"device: {quoted(name)} is not available here ({reason}). "
            f"Choose from: auto, {', '.join(present)}."
        ) from error
    return sample.device


def build_model(
    spec: Component, device: torch.device, dtype: torch.dtype
) -> tuple[Callable[..., Any], Path | None]:
    """The model, and the file that defines it."""
    model, file = usercode.load(spec.name, "model")
    options = Keywords(model).checked(spec.options, "model")
    with blamed_on("model: constructing it"):
        if inspect.isclass(model):
            model = model(**options)
        elif options:
            model = partial(model, **options)
        return (model.to(device, dtype) if isinstance(model, torch.nn.Module) else model), file


def build_guide(spec: Component, model: Callable[..., Any]) -> Any:
    """A guide as ``fit`` takes it. A class stays a class, so that ``fit`` can choose its start."""
    guide = _find(spec.name, "guide", _exports(guides, "Auto"))
    parameters = _parameters(guide)
    options = parameters.checked(spec.options, "guide")
    for key in options.keys() & {"init_loc_fn", "create_plates"}:
        options[key] = _find(str(options[key]), f"guide.{key}", _exports(guides, "init_to_"))
    with blamed_on("guide: constructing it"):
        if not inspect.isclass(guide):
            if "model" in parameters.named:
                return guide(model, **options)
        elif issubclass(guide, torch.nn.Module) and "model" in parameters.named:
            guide(model, **options)  # A bad option should show now.
        else:
            return guide(**options)
    return partial(guide, **options) if options else guide


def build_elbo(spec: Component) -> Any:
    """An ELBO object."""
    builtin = {name: kind for name, kind in _exports(elbo).items() if name.endswith("ELBO")}
    kind = _find(spec.name, "elbo", builtin)
    options = _parameters(kind).checked(spec.options, "elbo")
    with blamed_on("elbo: constructing it"):
        return kind(**options)


def build_optimizer(spec: Component) -> pyro.optim.PyroOptim:
    """A Pyro optimiser, from the name of a torch optimiser or a function that returns one."""
    kinds = {
        name: kind
        for name, kind in vars(torch.optim).items()
        if name in vars(pyro.optim) and inspect.isclass(kind)
    }
    kinds["ClippedAdam"] = pyro.optim.clipped_adam.ClippedAdam
    kind = _find(spec.name, "optimizer", kinds)
    options = {key: tuple(v) if isinstance(v, list) else v for key, v in spec.options.items()}
    options = Keywords(kind).checked(options, "optimizer")
    with blamed_on("optimizer: constructing it"):
        if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer):
            kind([torch.zeros(1, requires_grad=True)], **options)  # Pyro waits for the first step.
            return pyro.optim.PyroOptim(kind, options, None)  # type: ignore[arg-type]
        return kind(**options)


def _exports(module: Any, prefix: str = "") -> dict[str, Any]:
    """The classes and functions that a package gathers."""
    return {k: v for k, v in vars(module).items() if k.startswith(prefix) and callable(v)}


def _find(name: str, key: str, builtin: Mapping[str, Any]) -> Any:
    if ":" in name:
        return usercode.load(name, key)[0]
    for known, value in builtin.items():
        if known.casefold() == name.casefold():
            return value
    raise RunError(f"{key}: unknown name {quoted(name)}. {suggestion(name, builtin)}")


def _parameters(kind: Any) -> Keywords:
    """What a callable accepts. A class that takes ``**kwargs`` hands them on to its bases."""
    chain = [kind]
    bases = kind.__mro__[1:] if inspect.isclass(kind) else ()
    for base in (each for each in bases if "__init__" in vars(each)):
        if not Keywords(chain[-1]).takes_any or base in (object, torch.nn.Module):
            break
        chain.append(base)
    return Keywords(*chain)
