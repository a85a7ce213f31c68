"""Training: ``fit``, with checkpoints that a later run can continue from."""

import signal
import time
import warnings
from pathlib import Path
from typing import Any

import pyro

from pyro_devguide.fitting import FitResult, FitWarning, fit
from pyro_devguide.fitting.refine import Steering
from pyro_devguide.parallel import Team
from pyro_devguide.runner import folder, record
from pyro_devguide.runner.experiment import Experiment
from pyro_devguide.runner.messages import RunError, note
from pyro_devguide.runner.signals import Stopped, on_stop_signal
from pyro_devguide.runner.usercode import blamed_on

CHECKPOINT_SECONDS = 10.0


def starting_point(experiment: Experiment, resume: bool, overwrite: bool) -> dict[str, Any] | None:
    """The checkpoint to continue, or None to start afresh. Refuses to lose earlier results."""
    path = experiment.config.folder
    found = folder.existing(path)
    if overwrite or not found:
        return None
    if not resume or folder.CHECKPOINT not in found:
        proceed = "--resume to continue that run, " * (folder.CHECKPOINT in found)
        raise RunError(
            f"{path} already holds {', '.join(found)}. "
            f"Pass {proceed}--overwrite to replace it, or output=FOLDER to keep it."
        )
    checkpoint = folder.load_checkpoint(path)
    changed = record.changes(checkpoint["identity"], record.identity(experiment))
    if changed == [record.MODEL_CODE] and folder.diagnostics(path) is None:
        # The edit may be the very fix that lets an interrupted run go on.
        note("the model's file has changed since the checkpoint. Continuing with the new code.")
    elif changed:
        raise RunError(
            f"cannot resume {path}: {' and '.join(changed)} changed since its checkpoint. "
            "Undo the change, start again with --overwrite, or set output=FOLDER to keep both."
        )
    return checkpoint


def train(
    experiment: Experiment, checkpoint: dict[str, Any] | None, team: Team
) -> tuple[FitResult, float]:
    """Fit to the end. Returns the result, and the seconds that all the run's sittings took."""
    config = experiment.config
    steps, max_steps = config.fit.steps, config.fit.max_steps
    saver = _Saver(experiment, checkpoint, team)
    with on_stop_signal(saver.stop_at_next_block), warnings.catch_warnings(), blamed_on("the fit"):
        warnings.simplefilter("ignore", FitWarning)  # They are reported with the results.
        pyro.clear_param_store()
        result = fit(
            experiment.model,
            steps=steps and min(steps, max_steps or steps),
            max_steps=None if steps else max_steps,
            shard=config.data.plate if team.size > 1 else None,
            callbacks=[saver],
            resume=checkpoint and checkpoint["fit"],
            **fit_options(experiment),
        )
        if result.interrupted:  # In the middle of a block, where there is no state to resume.
            raise KeyboardInterrupt
        saver.save(result.steps, result.state_dict())
        saver.stop_if_asked()
    return result, saver.seconds


def fit_options(experiment: Experiment) -> dict[str, Any]:
    """The options of ``fit`` that a saved fit must be given again."""
    config, plate = experiment.config, experiment.config.data.plate
    options = {key: getattr(experiment, key) for key in ("guide", "elbo", "optimizer")}
    options |= {"kwargs": experiment.arguments, "row_args": experiment.row_arguments or None}
    options |= {"particles": config.fit.particles, "refine": config.fit.refine, "seed": config.seed}
    options |= {key: getattr(config.fit, key) for key in (*Steering._fields, "init")}
    plates = experiment.survey.plate_sizes
    options["coords"] = {
        name: labels for name, labels in experiment.coords.items() if name in plates
    }
    size = config.fit.batch_size
    if size is not None and plate is not None and size < experiment.survey.plate_sizes[plate]:
        options |= {"batch_size": size, "plate": plate}
    return options


class _Saver:
    """``fit``'s callback. Between blocks of steps, the state is complete and can be stored."""

    def __init__(
        self, experiment: Experiment, checkpoint: dict[str, Any] | None, team: Team
    ) -> None:
        self.experiment, self.team = experiment, team
        self.folder: Path = experiment.config.folder
        self.started = time.monotonic() - (checkpoint["seconds"] if checkpoint else 0.0)
        self.saved_step = 0
        self.saved_at: float | None = None
        self.signal: int | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def __call__(self, run: Any) -> None:
        asked = self.team.largest(self.signal or 0)  # A signal to any rank stops them all.
        with self.team.together():
            if asked or (self.team.leads and self._due(run)):
                self.save(run.step, run.state_dict())
        if asked:
            self.signal = asked
            self.stop_if_asked()

    def _due(self, run: Any) -> bool:
        if self.saved_at is None:
            return True
        every = self.experiment.config.fit.checkpoint_every
        if every and run.chains is None:  # Chains take no steps.
            return run.step // every > self.saved_step // every
        return time.monotonic() - self.saved_at >= CHECKPOINT_SECONDS

    def save(self, step: int, state: dict[str, Any]) -> None:
        if self.team.leads:
            self._write(step, state)
        self.saved_step, self.saved_at = step, time.monotonic()

    def _write(self, step: int, state: dict[str, Any]) -> None:
        identity = record.identity(self.experiment)
        checkpoint = {"identity": identity, "step": step, "seconds": self.seconds, "fit": state}
        if self.saved_at is None:
            # Earlier results go only once there is a checkpoint to take their place.
            folder.save_checkpoint(self.folder, checkpoint, outdating=folder.RESULTS)
            folder.write(self.folder / folder.RESOLVED, record.resolved_text(self.experiment))
            if (stale := self.folder / folder.PREDICTIONS).exists():
                note(f"{stale} is from the earlier fit. Run predict again.")
        else:
            folder.save_checkpoint(self.folder, checkpoint)

    def stop_at_next_block(self, number: int) -> None:
        if self.signal == number == signal.SIGINT:
            raise Stopped(
                number, "stopped without waiting. The last checkpoint, if any, is intact."
            )
        self.signal = self.signal or number

    def stop_if_asked(self) -> None:
        if self.signal is not None:
            message = f"stopped at step {self.saved_step} and saved. Continue with --resume."
            raise Stopped(self.signal, message)
