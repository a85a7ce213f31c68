"""Loading: from a config to everything that a fit needs, checked against the model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch

from pyro_devguide.model.kinds import LATENT
from pyro_devguide.model.survey import Survey
from pyro_devguide.placement import placed
from pyro_devguide.placement.ambient import default_dtype
from pyro_devguide.runner import components, usercode
from pyro_devguide.runner.data.arguments import ModelInputs, load_data
from pyro_devguide.runner.hashes import data_hash, file_hashes
from pyro_devguide.runner.integers import describe_ranges, integer_candidates, is_out_of_range
from pyro_devguide.runner.labels import label_dimensions
from pyro_devguide.runner.messages import RunError, listed, note, quoted, suggestion
from pyro_devguide.runner.parameters import Keywords
from pyro_devguide.runner.schema import Config
from pyro_devguide.runner.scoring import survey_model


@dataclass(frozen=True)
class Experiment:
    """A config with its code imported and its data on the device."""

    config: Config
    device: torch.device
    model: Callable[..., Any]
    arguments: dict[str, Any]
    # The arguments that hold one entry for each row of `data.plate`.
    row_arguments: list[str]
    guide: Any
    elbo: Any
    optimizer: Any
    survey: Survey
    # Labels by dimension, and names for the event dimensions of labelled sites.
    coords: dict[str, list[str]]
    dims: dict[str, list[str]]
    # Hashes of what was read, and how many rows were left out.
    inputs: dict[str, Any]
    # For each argument of categories or dates, the keys that read another table the same way.
    codings: dict[str, dict[str, Any]]
    # For each row of the table, whether the arguments have it. None if they have all.
    kept: np.ndarray | None
    row_labels: list[str] | None


def load_experiment(config: Config) -> Experiment:
    """Import, read and trace. Whatever is wrong with the input shows here, before training."""
    dtype = getattr(torch, config.dtype)
    device = components.choose_device(config.device, dtype)
    usercode.forget_files()
    pyro.set_rng_seed(config.seed)
    # For the networks and constants that a model's file creates as it is imported.
    with default_dtype(torch.promote_types(dtype, torch.float32)):
        model, model_file = components.build_model(config.model, device, dtype)
        parameters = Keywords(model)
        data = load_data(config.data, parameters, dtype)
        tensors = filter(torch.is_tensor, data.arguments.values())
        is_default = (device.type, dtype) == ("cpu", torch.float32)
        if not is_default and not any(map(torch.is_floating_point, tensors)):
            model = placed(model, device=device, dtype=dtype)  # It has no data to follow.
        guide = config.guide and components.build_guide(config.guide, model)
        elbo = config.elbo and components.build_elbo(config.elbo)
        optimizer = config.optimizer and components.build_optimizer(config.optimizer)
    inputs = {
        "data_sha256": data_hash(data.arguments),
        "dropped_rows": 0 if data.kept is None else int((~data.kept).sum()),
        "data_files": file_hashes(config.data.file),
        "model_files": file_hashes([model_file] if model_file else []),
    }
    with usercode.blamed_on("the model"):
        arguments, survey = _settle_arguments(model, data, device)
    unfilled = [n for n, p in parameters.named.items() if p.default is None and n not in arguments]
    _check_observed(survey, unfilled, has_data=bool(config.data.file or arguments))
    rows = _row_arguments(config, survey, arguments)
    coords, dims = label_dimensions(config, survey, data)
    return Experiment(
        config,
        device,
        model,
        arguments,
        rows,
        guide,
        elbo,
        optimizer,
        survey,
        coords,
        dims,
        inputs,
        data.codings,
        data.kept,
        data.row_labels,
    )


def _settle_arguments(
    model: Callable[..., Any], data: ModelInputs, device: torch.device
) -> tuple[dict[str, Any], Survey]:
    """Move the data, with whole numbers as floats unless the model needs them as integers."""
    floats = {
        name: value.to(device) if isinstance(value, torch.Tensor) else value
        for name, value in data.arguments.items()
    }
    faults: list[tuple[Exception, dict[str, Any]]] = []
    for arguments in _typings(model, floats, data, device):
        try:
            return arguments, survey_model(model, arguments)
        except Exception as error:
            faults.append((error, arguments))
    for fault, arguments in faults:
        integers = {n: v for n, v in arguments.items() if getattr(v, "dtype", None) is torch.int64}
        integers = {n: v for n, v in integers.items() if "levels" not in data.codings.get(n, ())}
        if integers and is_out_of_range(fault):
            fault.add_note(describe_ranges(integers))
            raise fault
    # The first candidate has only what the model was seen to need, so its fault is the real one.
    raise faults[1 if data.exact else 0][0]


def _typings(
    model: Callable[..., Any], floats: dict[str, Any], data: ModelInputs, device: torch.device
) -> Iterator[dict[str, Any]]:
    """The arguments as floats, and then with the integers that the model may need."""
    yield floats
    if data.exact:
        exact = {name: make() for name, make in data.exact.items()}
        for names in integer_candidates(lambda: survey_model(model, floats), floats, exact):
            yield floats | {name: exact[name].to(device) for name in names}


def _check_observed(survey: Survey, unfilled: list[str], has_data: bool) -> None:
    """``y=None`` with no column ``y`` would otherwise fit the prior without a word."""
    if not (survey.names(*LATENT) or survey.parameters):
        raise RunError("the model has no latent sites and no parameters: there is nothing to fit.")
    if unfilled and has_data:
        problem = f"the data has no column for the model's argument {listed(unfilled)}"
        if not survey.names("observed", "factor"):
            raise RunError(f"{problem}, so nothing is observed. Name one under data.columns.")
        note(f"{problem}, which stays None.")


def _row_arguments(config: Config, survey: Survey, arguments: dict[str, Any]) -> list[str]:
    if (plate := config.data.plate) is None:
        return []
    if plate not in survey.plate_sizes:
        hint = suggestion(plate, survey.plate_sizes)
        raise RunError(f"data.plate: the model has no plate {quoted(plate)}. {hint}")
    size = survey.plate_sizes[plate]
    tensors = {name: v for name, v in arguments.items() if isinstance(v, torch.Tensor) and v.ndim}
    rows = [name for name, tensor in tensors.items() if len(tensor) == size]
    if not rows:
        lengths = ", ".join(f"{name} has {len(tensor):,}" for name, tensor in tensors.items())
        raise RunError(
            f"data.plate: the plate {quoted(plate)} has size {size:,}, but no argument has that "
            f"many rows ({lengths or 'none is an array'})."
        )
    return rows
