"""From a finished run's folder back to its experiment and its result."""

import io
from contextlib import redirect_stderr
from pathlib import Path

import pyro

from pyro_devguide.fitting import FitResult, load_fit
from pyro_devguide.rng import borrowed_generators, private_host_rng
from pyro_devguide.runner import folder, record
from pyro_devguide.runner.config import read_settings, validate
from pyro_devguide.runner.experiment import Experiment, load_experiment
from pyro_devguide.runner.hashes import file_hashes
from pyro_devguide.runner.messages import RunError
from pyro_devguide.runner.schema import located
from pyro_devguide.runner.training import fit_options
from pyro_devguide.runner.usercode import blamed_on

_EARLY = ("0.1.", "0.2.")  # These read comments as rows, and merged cells as empty.


def reopen(path: Path) -> tuple[Experiment, FitResult]:
    """Load a finished run, and leave its folder, the param store and the generators alone."""
    if not (path / folder.CHECKPOINT).is_file():
        is_sweep = any(path.glob(f"*/{folder.CHECKPOINT}"))
        hint = "Name one of the runs inside it." if is_sweep else "Name the output of a run."
        raise RunError(f"{path} is not a run folder: it has no {folder.CHECKPOINT}. {hint}")
    if folder.diagnostics(path) is None:
        raise RunError(f"the run in {path} has not finished. Continue it with --resume.")
    settings, checkpoint = read_settings(path / folder.RESOLVED), folder.load_checkpoint(path)
    origin = located(Path(str(settings["output"])), path)
    config = validate(settings, path / folder.RESOLVED, origin)
    if (config.record or {}).get("versions", {}).get("pyro-devguide", "").startswith(_EARLY):
        data = config.data.model_copy(update={"comments": False, "merged_cells": False})
        config = config.model_copy(update={"data": data})
    files = (config.record or {}).get("model_files", {})
    # Checked before it is imported, since an edited file may no longer run.
    now = file_hashes(located(Path(name), path, origin) for name in files)
    if list(now.values()) != list(files.values()):
        raise RunError(_changed(path, f"the model's file {', '.join(files)}"))
    with pyro.get_param_store().scope(), borrowed_generators(), private_host_rng():
        with redirect_stderr(io.StringIO()):  # The run has given its notes on the data.
            experiment = load_experiment(config)
        if changed := record.changes(checkpoint["identity"], record.identity(experiment)):
            sources = "".join(f" in {file}" for file in config.data.file[:1])
            what = " and ".join(changed).replace("the data", f"the data{sources}")
            raise RunError(_changed(path, what))
        with blamed_on(f"opening {path}"):
            pyro.clear_param_store()
            options = fit_options(experiment) | {
                "steps": config.fit.steps,
                "max_steps": config.fit.max_steps,
            }
            result = load_fit(checkpoint["fit"], experiment.model, **options)
    return experiment, result


def _changed(path: Path, what: str) -> str:
    return f"cannot open {path}: {what} changed or moved since the run. Restore it, or run again."
