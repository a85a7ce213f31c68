"""What a run finds out about its model besides the posterior: its prior, and its outliers."""

import hashlib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_devguide.fitting import FitResult, FitWarning
from pyro_devguide.fitting.loo import Loo
from pyro_devguide.runner import folder
from pyro_devguide.runner.experiment import Experiment

_PRIOR_DRAWS = 1000


def prior_draws(experiment: Experiment, result: FitResult) -> Any:
    """A dataset like the posterior's. None if the prior is flat, or the model fails under it."""
    labels: dict[str, Any] = {"coords": experiment.coords, "dims": experiment.dims}
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        try:
            tree = result.to_datatree(_PRIOR_DRAWS, predictive=False, prior=True, **labels)
        except (ValueError, RuntimeError):
            return None
    return tree["prior"].to_dataset()


def estimate(result: FitResult) -> Loo | None:
    """None if the fit has no such estimate, as a point estimate has not."""
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # The report tells of them.
        try:
            return result.loo()
        except ValueError:
            return None


def loo_facts(loo: Loo, result: FitResult) -> dict[str, Any]:
    """For ``diagnostics.json``. Estimates can be compared only if their hashes are equal."""
    values = torch.cat(list(result._observed_values(None).values())).float().numpy()
    return {
        "elpd": loo.elpd,
        "se": loo.se,
        "largest_k": loo.largest_k,
        "observed_sha256": hashlib.sha256(values.tobytes()).hexdigest(),
    }


def loo_table(experiment: Experiment, loo: Loo) -> pd.DataFrame:
    """Each observation's site, its row's label or number, and its share of the estimate."""
    labels, rows = experiment.coords.get(experiment.config.data.plate or ""), []
    for site, positions in loo.rows.items():
        traced = experiment.survey.sites[site]
        batch = traced.shape[: len(traced.shape) - traced.event_dim]
        names = labels if labels and batch == (len(labels),) else None
        rows += [(site, names[i] if names else i + 1) for i in positions.tolist()]
    table = pd.DataFrame(rows, columns=["site", "row"])
    return table.assign(elpd=loo.pointwise.numpy(), pareto_k=loo.pareto_k.numpy())


def stored_estimate(path: Path) -> tuple[str, Loo] | None:
    """A finished run's hash of its observations and its estimate, if it has one."""
    facts = (folder.diagnostics(path) or {}).get("loo")
    if not facts or not (path / folder.LOO).is_file():
        return None
    table = pd.read_csv(path / folder.LOO, usecols=["elpd", "pareto_k"], dtype=np.float64)
    shapes, terms = (torch.tensor(table[key].to_numpy()) for key in ("pareto_k", "elpd"))
    loo = Loo(facts["elpd"], facts["se"], facts["largest_k"], shapes, terms, {})
    return facts["observed_sha256"], loo
