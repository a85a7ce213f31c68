"""What the commands do with one config, or with finished runs."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd
import pyro
import torch

from pyro_devguide import files
from pyro_devguide.fitting import FitResult, FitWarning
from pyro_devguide.fitting.comparison import needs_refits, ranked
from pyro_devguide.fitting.validation.loo import MAX_REFITS, Loo
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.parallel import ALONE, Team
from pyro_devguide.runner import checks, folder, predictions
from pyro_devguide.runner.experiment import Experiment, load_experiment
from pyro_devguide.runner.messages import RunError, note
from pyro_devguide.runner.reopening import reopen
from pyro_devguide.runner.report import shown
from pyro_devguide.runner.results import csv_text, write_results
from pyro_devguide.runner.roles import require_levels
from pyro_devguide.runner.schema import Config
from pyro_devguide.runner.training import starting_point, train

MAX_PRINTED_ROWS = 60


def run(config: Config, resume: bool = False, overwrite: bool = False, team: Team = ALONE) -> None:
    """Load, train and write. Of several ranks, only the first touches the folder."""
    if team.size > 1 and config.data.plate is None:
        raise RunError(f"data.plate must name the plate whose rows the {team.size} ranks divide.")
    checkpoint = None
    with pyro.get_param_store().scope(), ExitStack() as held:
        with team.together():
            experiment = load_experiment(config)
            require_levels(experiment)
            if team.leads:
                held.enter_context(folder.locked(config.folder))
                checkpoint = starting_point(experiment, resume, overwrite)
        if resume and team.leads:
            print(f"resuming from step {checkpoint['step'] if checkpoint else 0}", flush=True)
        result, seconds = train(experiment, checkpoint, team)
        if not team.leads:
            return
        summary = write_results(experiment, result, seconds)
    print_table(summary.reset_index())
    state = "converged" if result.converged else "not converged"
    if result.method == "mcmc":
        print(f"\n{result.steps:,} steps and then MCMC in {seconds:.1f} s, {state}")
    else:
        k = shown(result.pareto_k)
        print(f"\n{result.steps:,} steps in {seconds:.1f} s, {state}; Pareto k {k}")
    if result.density_dtype.itemsize > getattr(torch, config.dtype).itemsize:
        print(f"The density was computed in float64, where {config.dtype} would have rounded it.")
    if experiment.survey.parameters:
        print(f"Point estimates of the model's parameters: {config.folder / folder.PARAMETERS}")
    print(f"Report: {config.folder / folder.REPORT}", flush=True)
    for problem in result.problems:
        note(problem)


def check(config: Config) -> None:
    """Load, and show what the model receives and what it samples."""
    with pyro.get_param_store().scope():
        experiment = load_experiment(config)
        require_levels(experiment)
    arguments = [
        (name, "argument", tuple(value.shape), value.device, value.dtype)
        for name, value in experiment.arguments.items()
        if isinstance(value, torch.Tensor)
    ]
    survey = experiment.survey
    sites = [
        (name, "latent" if site.kind in LATENT else site.kind, tuple(site.shape), *site.place)
        for name, site in (survey.parameters | survey.sites).items()
    ]
    rows = [[str(cell).removeprefix("torch.") for cell in row] for row in arguments + sites]
    print_table(pd.DataFrame(rows, columns=["name", "kind", "shape", "device", "dtype"]), len(rows))
    latent, observed = survey.size(*LATENT), survey.size("observed")
    print(f"\nThe config is valid: {latent:,} latent and {observed:,} observed values.")


def predict(path: Path, file: Path, output: Path | None, overrides: Sequence[str]) -> None:
    """Write a row of predictions for each row of ``file``."""
    experiment, result = reopen(path)
    output = output or path / folder.PREDICTIONS
    inputs = [file, *experiment.config.data.file, *map(Path, experiment.inputs["model_files"])]
    inputs += [path / name for name in (folder.RESOLVED, *folder.existing(path))]
    if output.is_dir() or output.resolve() in [each.resolve() for each in inputs]:
        raise RunError(f"the output {output} is a folder, an input or a run's file. Name another.")
    table = predictions.predict(experiment, result, file, overrides)
    output.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(output) as stream:
        stream.write(csv_text(table).encode(errors="backslashreplace"))
    print_table(table, 10)
    print(f"\nPredictions: {output}")


def compare(paths: Sequence[Path]) -> None:
    """Print the runs by their leave-one-out estimates, the best first."""
    names = [path.resolve().name for path in paths]
    names = names if len(set(names)) == len(names) else list(map(str, paths))
    runs = {}
    for name, path in zip(names, paths, strict=True):
        with _notes_on(name):
            runs[name] = reopen(path)
    estimates = {}
    try:
        if refits := needs_refits({name: result for name, (_, result) in runs.items()}, None):
            note("a run has point estimates, so all are scored by refits on ten folds.")
        for name, (experiment, result) in runs.items():
            with _notes_on(name):
                estimates[name] = result.kfold() if refits else _loo(name, experiment, result)
        table = ranked(estimates)
    except ValueError as error:
        raise RunError(f"cannot compare: {error}") from error
    print_table(table.rename_axis("run").reset_index(), len(estimates))
    print("\nHigher elpd predicts better. A difference under 4, or twice its se, decides little.")


def _loo(name: str, experiment: Experiment, result: FitResult) -> Loo:
    """Its notes name rows as the run's report does."""
    row = checks.row_namer(experiment, result)

    def spell(site: str, position: int) -> str:
        return f"row {row(site, position)} of {site}"

    loo, notes = result._fitted.loo(None, None, MAX_REFITS, result.reliable, None, spell)
    for text in notes:
        note(f"{name}: {text}")
    return loo


@contextmanager
def _notes_on(name: str) -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always", category=FitWarning) as caught:
        yield
    for warning in caught or ():
        note(f"{name}: {warning.message}")


def print_table(table: pd.DataFrame, limit: int = MAX_PRINTED_ROWS) -> None:
    """Print aligned columns, numbers to the right. What cannot be shown is spelled out."""
    encoding = sys.stdout.encoding or "utf-8"
    columns = []
    for name, values in table.head(limit).items():
        cells = [str(name), *map(shown, values.tolist())]
        cells = [cell if cell.isprintable() else repr(cell)[1:-1] for cell in cells]
        cells = [cell.encode(encoding, "backslashreplace").decode(encoding) for cell in cells]
        pad = str.rjust if values.dtype.kind in "iuf" else str.ljust
        width = max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    print("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)))
    if len(table) > limit:
        print(f"... and {len(table) - limit:,} more rows")
