"""What a run finds out about its model besides the posterior: its prior, and its outliers."""

import hashlib
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch

from pyro_devguide.errors import first_line
from pyro_devguide.fitting import FitResult, FitWarning
from pyro_devguide.fitting.validation.loo import Loo, Scored
from pyro_devguide.runner import folder
from pyro_devguide.runner.experiment import Experiment
from pyro_devguide.runner.messages import listed, note

_PRIOR_DRAWS = 1000


def prior_draws(experiment: Experiment, result: FitResult) -> Any:
    """A dataset like the posterior's. None if the prior is flat, or the model fails under it."""
    labels: dict[str, Any] = {"coords": experiment.coords, "dims": experiment.dims}
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        try:
            tree = result.to_datatree(_PRIOR_DRAWS, predictive=False, prior=True, **labels)
        except (ValueError, RuntimeError) as error:
            note(f"the report shows no prior: {first_line(error)}")
            return None
    return tree["prior"].to_dataset()


def estimate(result: FitResult) -> Loo | None:
    """Without refits, which `compare` makes. None if that would flatter the fit, or it has none."""
    fitted = result._fitted
    try:
        if estimated := fitted.trained or fitted.point_estimates():
            raise ValueError(
                f"it would flatter the point estimates of {listed(estimated)}. The command compare "
                "refits them."
            )
        with fitted.validating(None, None, None) as validator:
            loo = validator.loo(result.reliable, max_refits=0)
    except ValueError as error:
        note(f"the report has no leave-one-out estimate: {first_line(error)}")
        return None
    for text in validator.notes:
        note(text)
    return loo


def loo_facts(loo: Loo) -> dict[str, Any]:
    """For ``diagnostics.json``. Estimates can be compared only if their hashes are equal."""
    scored = cast(Scored, loo._scored)
    content = scored.values.float().numpy().tobytes() or b"".join(sorted(scored.arrays))
    return {
        "elpd": loo.elpd,
        "se": loo.se,
        "p_loo": loo.p_loo,
        "max_k": loo.max_k if math.isfinite(loo.max_k) else None,
        "k_threshold": loo.k_threshold,
        "largest_k": loo.k_threshold,  # Its name in this format.
        "left_out": list(scored.unscored),
        "observed_sha256": hashlib.sha256(
            content + b"left out" * bool(scored.unscored)
        ).hexdigest(),
    }


def row_namer(experiment: Experiment, result: FitResult) -> Callable[[str, int], Any]:
    """Gives an observation's label or number in the table, from its site and its position there."""
    structure = result._fitted.data.structure
    numbers = [] if experiment.kept is None else (np.flatnonzero(experiment.kept) + 1).tolist()
    labels = experiment.row_labels or numbers

    def name(site: str, position: int) -> Any:
        node = structure.sites[site]
        is_of_rows = node.shape[: structure.row_dims(node)] == (len(labels),)
        return labels[position] if is_of_rows else position + 1

    return name


def loo_table(loo: Loo, name: Callable[[str, int], Any]) -> pd.DataFrame:
    """Each observation's site, its row's label or number, and its share of the estimate."""
    rows = [
        (site, name(site, i)) for site, positions in loo.rows.items() for i in positions.tolist()
    ]
    table = pd.DataFrame(rows, columns=["site", "row"])
    return table.assign(elpd=loo.pointwise.numpy(), pareto_k=loo.pareto_k.numpy())


def stored_estimate(path: Path) -> tuple[str, Loo] | None:
    """A finished run's hash of its observations and its estimate, if it has one."""
    facts = (folder.diagnostics(path) or {}).get("loo")
    if not facts or not (path / folder.LOO).is_file():
        return None
    table = pd.read_csv(path / folder.LOO, usecols=["elpd", "pareto_k"], dtype=np.float64)
    shapes, terms = (torch.tensor(table[key].to_numpy()) for key in ("pareto_k", "elpd"))
    none, in_sample = torch.zeros_like(terms).bool(), facts["elpd"] + facts.get("p_loo", math.nan)
    loo = Loo(facts["largest_k"], shapes, terms, none, {}, in_sample)
    return facts["observed_sha256"], loo
