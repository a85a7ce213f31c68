"""How the rows of a new table stand to the fit's: the same units, new ones, or later ones."""

from itertools import compress

import torch

from pyro_devguide.fitting.fitted import Fitted
from pyro_devguide.model.structure import ARGUMENT
from pyro_devguide.prediction.prediction import Query
from pyro_devguide.runner.experiment import Experiment
from pyro_devguide.runner.messages import note
from pyro_devguide.runner.new_rows import NewRows
from pyro_devguide.runner.roles import Roles


def table_query(
    experiment: Experiment, roles: Roles, fitted: Fitted, new: NewRows
) -> tuple[Query, torch.Tensor | None]:
    """The query, and the place of each new row among its rows, if it has others too."""
    columns, arguments, unknown = [*roles.predictors, *roles.responses], new.arguments, new.unknown
    with fitted.drawing(None, 0):
        structure = fitted.data.structure
        axis = structure.arguments[columns[0]].dims[0]
        is_series = fitted.coupling.is_chain(axis)
    old_labels, labels = _labels(experiment, roles, new)
    if is_series and not _starts_with_the_fit(experiment, columns, arguments, old_labels, labels):
        places = _places_in_series(roles.rows, len(arguments[columns[0]]), old_labels, labels)
        arguments, unknown = _after_the_fit(experiment, roles, new, places)
        if later := int((places >= roles.rows).sum()):
            note(f"the model's rows form a series. {later:,} new ones are taken to come next.")
        return Query(((), arguments), keep=structure.latent_on[axis], unknown=unknown), places
    if labels:
        name = ARGUMENT + columns[0]
        return Query(
            ((), arguments), labels=({name: old_labels}, {name: labels}), unknown=unknown
        ), None
    says_nothing = not (is_series or roles.predictors) and all(u.all() for u in unknown.values())
    redraw = structure.latent_on.get(axis, []) if says_nothing else []
    return Query(((), arguments), redraw=redraw, unknown=unknown), None


def _labels(experiment: Experiment, roles: Roles, new: NewRows) -> tuple[list, list]:
    """Those of the fitted and the new rows: ``row_labels``, or a category that names each row."""
    pairs = [(experiment.row_labels or [], list(compress(new.labels or (), new.kept)))]
    for name in roles.predictors:
        if "levels" in experiment.codings.get(name, ()) and experiment.arguments[name].dim() == 1:
            pairs.append((experiment.arguments[name].tolist(), new.arguments[name].tolist()))
    return next(((old, now) for old, now in pairs if now and len(set(old)) == roles.rows), ([], []))


def _starts_with_the_fit(
    experiment: Experiment, columns: list[str], arguments: dict, old_labels: list, labels: list
) -> bool:
    if labels:
        return labels[: len(old_labels)] == old_labels
    pairs = ((experiment.arguments[name], arguments[name]) for name in columns)
    return all(
        len(now) >= len(old) and old.isclose(now[: len(old)], 0.0, 0.0, equal_nan=True).all()
        for old, now in pairs
    )


def _places_in_series(fitted: int, count: int, old_labels: list, labels: list) -> torch.Tensor:
    """A row with a label of the fit's has that row's place. The others follow, in their order."""
    known = {label: place for place, label in enumerate(old_labels)}
    places = torch.tensor([known.get(label, -1) for label in labels] or [-1] * count, device="cpu")
    return places.where(places >= 0, fitted + (places < 0).cumsum(0) - 1)


def _after_the_fit(
    experiment: Experiment, roles: Roles, new: NewRows, places: torch.Tensor
) -> tuple[dict, dict[str, torch.Tensor]]:
    """The arguments and unknown responses of the fitted rows, with the new ones in their places."""
    arguments, unknown, is_later = dict(new.arguments), {}, places >= roles.rows
    for name in (*roles.predictors, *roles.responses):
        old, now = experiment.arguments[name], new.arguments[name]
        arguments[name] = torch.cat([old, now[is_later.to(now.device)]])
        if name in roles.predictors:
            arguments[name][places.to(now.device)] = now
        else:
            unknown[name] = torch.cat([is_later.new_zeros(roles.rows), new.unknown[name][is_later]])
    return arguments | dict.fromkeys(roles.row_counts, roles.rows + int(is_later.sum())), unknown
