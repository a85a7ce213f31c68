"""What a run was: its settings, inputs and versions, and whether another run is the same one."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from pyro_devguide._version import __version__
from pyro_devguide.runner import folder, safe_yaml
from pyro_devguide.runner.experiment import Experiment
from pyro_devguide.runner.hashes import file_hashes
from pyro_devguide.runner.messages import RunError
from pyro_devguide.runner.schema import Component, Config

MODEL_CODE = "the model's file"


def resolved_text(experiment: Experiment) -> str:
    """A config that repeats the run, with a record of what it ran on."""
    versions = {"python": platform.python_version(), "pyro-devguide": __version__}
    versions["torch"] = str(torch.__version__)  # PyPI's metadata leaves out the build, as +cu130.
    versions |= {name: version(name) for name in ("pyro-ppl", "numpy", "pandas")}
    record = {
        "format": folder.FORMAT,
        "versions": versions,
        "device": str(experiment.device),
        **experiment.inputs,
    }
    return safe_yaml.dump(experiment.config.resolved() | {"record": record})


def identity(experiment: Experiment) -> dict[str, Any]:
    """What must stay the same for a checkpoint to be continued. The folder and device may move."""

    def portable(component: Component | None) -> str | None:
        if component is None:
            return None
        return repr((Path(component.name).name, sorted(component.options.items())))

    config = experiment.config
    return {
        "the data": experiment.inputs["data_sha256"],
        MODEL_CODE: list(experiment.inputs["model_files"].values()),
        **{key: portable(getattr(config, key)) for key in ("model", "guide", "elbo", "optimizer")},
        "seed": config.seed,
        "dtype": config.dtype,
        "fit.batch_size": config.fit.batch_size,
        "fit.particles": config.fit.particles,
    }


def changes(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """The names of what differs between two identities."""
    return [name for name in stored if stored[name] != current.get(name)]


def is_finished(config: Config) -> bool:
    """Whether the folder holds this very config's results, from files that have not changed."""
    try:
        stored = safe_yaml.load(config.folder / folder.RESOLVED)
        record = stored["record"]
        hashes = record["data_files"] | record["model_files"]
        same_config = Config.model_validate(stored | {"device": config.device, "record": None})
        return (
            folder.diagnostics(config.folder) is not None
            and same_config.resolved() == config.resolved()
            and file_hashes(map(Path, hashes)) == hashes
        )
    except (RunError, ValueError, KeyError, TypeError):
        return False
