"""Writing: from a finished fit to the files of a run folder."""

import json
import math
from typing import Any

import pandas as pd
import pyro
import torch

from pyro_devguide.fitting import FitResult
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.runner import checks, folder, record
from pyro_devguide.runner.experiment import Experiment
from pyro_devguide.runner.messages import note
from pyro_devguide.runner.netcdf import netcdf_content
from pyro_devguide.runner.report import run_report
from pyro_devguide.runner.usercode import blamed_on

# A latent for each of a million rows must not exhaust the memory once training is over.
MAX_POSTERIOR_VALUES = 250_000_000
# Predictive draws of a long table would dwarf the posterior that they come with.
MAX_PREDICTIVE_VALUES = 10_000_000
# Past so many, a run leaves out the prior's draws, or leave-one-out, which `compare` still gives.
MAX_CHECKED_VALUES = 10_000


def write_results(experiment: Experiment, result: FitResult, seconds: float) -> pd.DataFrame:
    """Write every result beside the checkpoint, and return the summary."""
    path, draws = experiment.config.folder, _affordable_draws(experiment)
    labels: dict[str, Any] = {"coords": experiment.coords, "dims": experiment.dims}
    terms = max(experiment.survey.size("observed"), _factor_terms(experiment))
    predictive = draws * terms <= MAX_PREDICTIVE_VALUES
    if not predictive:
        note(f"predictive draws are left out: they would pass {MAX_PREDICTIVE_VALUES:,} values.")
    with blamed_on("drawing from the posterior"):
        summary = result.summary(draws, **labels)
        tree = result.to_datatree(draws, predictive=predictive, **labels)
        is_small = experiment.survey.size(*LATENT, "deterministic") <= MAX_CHECKED_VALUES
        prior = checks.prior_draws(experiment, result) if is_small else None
        is_short = terms <= MAX_CHECKED_VALUES
        loo = checks.estimate(result) if is_short else None
    rows = loo and checks.loo_table(loo, checks.row_namer(experiment, result))
    losses = pd.DataFrame({"step": range(1, len(result.losses) + 1), "loss": result.losses.numpy()})
    diagnostics = {
        "format": folder.FORMAT,
        "guide": getattr(result.guide, "__name__", type(result.guide).__name__),
        "method": result.method,
        "steps": result.steps,
        "backend": result.backend,
        "seconds": round(seconds, 3),
        "elbo": _finite(result.elbo),
        "pareto_k": _finite(result.pareto_k),
        "density_dtype": str(result.density_dtype).removeprefix("torch."),
        "divergences": result.divergences,
        "dropped_divergences": result.dropped_divergences,
        "converged": bool(result.converged),
        "reliable": bool(result.reliable),
        "problems": list(result.problems),
        "loo": checks.loo_facts(loo) if loo and math.isfinite(loo.se) else None,
    }
    folder.write(path / folder.SUMMARY, csv_text(summary.reset_index()))
    folder.write(path / folder.LOSSES, csv_text(losses))
    folder.write(path / folder.POSTERIOR, netcdf_content(tree))
    if parameters := _parameters(experiment):
        content = folder.in_memory(lambda file: torch.save(parameters, file))
        folder.write(path / folder.PARAMETERS, content)
    title, resolved = path.name, record.resolved_text(experiment)
    if rows is not None:
        folder.write(path / folder.LOO, csv_text(rows))
    if prior is not None:
        tree["prior"] = prior
    report = run_report(title, diagnostics, result, tree, rows, summary, resolved)
    folder.write(path / folder.REPORT, report)
    folder.write(path / folder.DIAGNOSTICS, json.dumps(diagnostics, indent=2) + "\n")
    return summary


def _factor_terms(experiment: Experiment) -> int:
    """A factor's value has a last dimension of size 0."""
    survey = experiment.survey
    return sum(survey.sites[name].shape[:-1].numel() for name in survey.names("factor"))


def _affordable_draws(experiment: Experiment) -> int:
    size = experiment.survey.size(*LATENT, "deterministic")
    asked, most = experiment.config.draws, max(2, MAX_POSTERIOR_VALUES // max(size, 1))
    if asked > most:
        note(f"storing {most:,} draws rather than {asked:,}, since each has {size:,} values.")
    return min(asked, most)


def _parameters(experiment: Experiment) -> dict[str, torch.Tensor]:
    """The model's own point estimates, which the fit left in the param store."""
    store = pyro.get_param_store()
    names = [name for name in experiment.survey.parameters if name in store]
    return {name: store[name].detach().to("cpu", copy=True) for name in names}


def _finite(value: float | None) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if value is not None and math.isfinite(value) else None


def csv_text(table: pd.DataFrame) -> str:
    """A table as CSV, in which no text would be taken for a formula by a spreadsheet."""

    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = table.select_dtypes(exclude=["number", "bool"]).map(inert)
    return table.assign(**text).rename(columns=inert).to_csv(index=False, lineterminator="\n")
