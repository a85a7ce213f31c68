"""What a fitted model's arguments and sites are to the rows of its table."""

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution, OrderedLogistic
from pyro.distributions.constraints import ordered_vector
from pyro.distributions.transforms import OrderedTransform

from pyro_devguide.errors import MODEL_FAULTS
from pyro_devguide.model.handlers import full_plates
from pyro_devguide.model.kinds import bare, kind_of
from pyro_devguide.model.probes import Broadcasting, init_unevenly
from pyro_devguide.placement import placed
from pyro_devguide.placement.place import tensors_in
from pyro_devguide.rng import private_rng
from pyro_devguide.runner.experiment import Experiment
from pyro_devguide.runner.messages import RunError, listed, quoted


class Roles(NamedTuple):
    """Which arguments of a model are its table's predictors, responses and counts."""

    rows: int
    predictors: list[str]
    responses: list[str]
    """Arguments with an entry for each row that are only observed: no distribution uses them."""
    row_counts: list[str]
    """Arguments that hold the number of rows."""
    classes: dict[str, list[str]]
    """For each observed site that is categorical, the names of its classes."""


def roles(experiment: Experiment) -> Roles:
    arguments = experiment.arguments
    tensors = {name: v for name, v in arguments.items() if torch.is_tensor(v) and v.ndim}
    if not tensors:
        raise RunError("the run's model takes no columns, so there is nothing to predict from.")
    names = experiment.row_arguments or [
        name for name, tensor in tensors.items() if len(tensor) == max(map(len, tensors.values()))
    ]
    sites = _sites(experiment, arguments)
    observed = {name: site for name, site in sites.items() if kind_of(site) == "observed"}
    responses = [name for name in names if _is_response(experiment, name, sites)]
    predictors = [name for name in names if name not in responses]
    classes = {name: _classes(experiment, site) for name, site in observed.items()}
    counts = _row_counts(experiment, names, sites)
    return Roles(len(tensors[names[0]]), predictors, responses, counts, classes)


def require_levels(experiment: Experiment) -> None:
    """Refuse to rank a response's labels by the alphabet, where the model takes them as ordered."""
    columns = experiment.config.data.columns
    sorted_as_text = {
        name: coding["levels"]
        for name, coding in experiment.codings.items()
        if "levels" in coding
        and columns[name].levels is None
        and not _is_numbered(coding["levels"])
    }
    sites = _sites(experiment, experiment.arguments) if sorted_as_text else {}
    has_cutpoints = any(map(_is_increasing, sites.values()))
    for (name, levels), site in itertools.product(sorted_as_text.items(), sites.values()):
        fn, column = bare(site["fn"]), experiment.arguments[name]
        if kind_of(site) != "observed" or not _same([column], [torch.as_tensor(site["value"])]):
            continue
        is_nominal = isinstance(fn, torch.distributions.Categorical) and not has_cutpoints
        if isinstance(fn, OrderedLogistic) or (len(levels) > 2 and not is_nominal):
            raise RunError(
                f"site {quoted(site['name'])} takes the categories of {quoted(name)} as ordered, "
                f"and the alphabet would rank them {listed(levels)}. List them from lowest to "
                f"highest under data.columns.{name}.levels."
            )


def _is_numbered(levels: list[str]) -> bool:
    """Whether each label starts with a number, and those rise."""
    starts = [re.match(r"[-+]?\d+(\.\d+)?", level) for level in levels]
    numbers = [float(start[0]) for start in starts if start]
    return len(numbers) == len(levels) and numbers == sorted(set(numbers))


def _is_increasing(site: Any) -> bool:
    fn = bare(site["fn"])
    is_transformed = any(isinstance(t, OrderedTransform) for t in getattr(fn, "transforms", ()))
    return is_transformed or (getattr(fn, "support", None) is ordered_vector)


def _row_counts(experiment: Experiment, names: list[str], sites: Mapping[str, Any]) -> list[str]:
    """The fewest numbers that must change with the rows. Others may equal their count by chance."""
    arguments, rows = experiment.arguments, len(experiment.arguments[names[0]])
    of_categories = {column.count for column in experiment.config.data.columns.values()}
    equal = [n for n, v in arguments.items() if type(v) is int and v == rows]
    equal = [name for name in equal if name not in of_categories]
    for size in range(len(equal)):
        for chosen in itertools.combinations(equal, size):
            with suppress(*MODEL_FAULTS):
                shorter = {n: arguments[n][1:] for n in names} | dict.fromkeys(chosen, rows - 1)
                if _predicted(_sites(experiment, arguments | shorter)) < _predicted(sites):
                    return list(chosen)
    return equal


def _predicted(sites: Mapping[str, Any]) -> int:
    observed = (site for site in sites.values() if kind_of(site) == "observed")
    return sum(max(s["fn"].shape().numel(), torch.as_tensor(s["value"]).numel()) for s in observed)


@torch.no_grad()
def _sites(experiment: Experiment, arguments: Mapping[str, Any]) -> dict[str, Any]:
    model = poutine.trace(placed(Broadcasting(init_unevenly)(experiment.model)))
    with poutine.block(), full_plates(), private_rng(experiment.device, seed=0):
        nodes = model.get_trace(**arguments).nodes
    return {name: site for name, site in nodes.items() if site["type"] == "sample"}


def _is_response(experiment: Experiment, name: str, sites: Mapping[str, Any]) -> bool:
    """Whether other values in this column change what is observed, and no distribution."""
    column = experiment.arguments[name]
    if column.layout is not torch.strided:
        return False
    if _same([column], [column.roll(1, 0)]):  # A constant column has no other values to try.
        return any(site["value"] is column for site in sites.values())
    try:
        # Both a new order and a new total.
        others = [column.roll(1, 0), column[:1].expand_as(column)]
        runs = [_sites(experiment, experiment.arguments | {name: each}) for each in others]
    except MODEL_FAULTS:  # The model depends on its values.
        return False
    drawn = [site for site in sites if kind_of(sites[site]) not in ("deterministic", "factor")]
    if not all(
        site in run and _same(_inputs(sites[site]), _inputs(run[site]))
        for run in runs
        for site in drawn
    ):
        return False
    before, after = ([torch.as_tensor(run[n]["value"]) for n in drawn] for run in (sites, runs[0]))
    return not _same(before, after)


def _inputs(site: Any) -> list[torch.Tensor]:
    """A mask that hides the gaps in a response is no part of what is predicted."""
    fn = bare(site["fn"])
    return list(tensors_in(fn.base_dist if isinstance(fn, MaskedDistribution) else fn))


def _same(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
        for a, b in zip(first, second, strict=True)
    )


def _classes(experiment: Experiment, site: Any) -> list[str]:
    fn, value = bare(site["fn"]), torch.as_tensor(site["value"])
    is_categorical = isinstance(fn, torch.distributions.Categorical)
    if not (is_categorical or isinstance(fn, torch.distributions.Bernoulli)):
        return []
    count = fn.param_shape[-1] if is_categorical else 2
    for name, coding in experiment.codings.items():
        levels = coding.get("levels", ())
        if len(levels) == count and _same([experiment.arguments[name]], [value]):
            return levels
    return list(map(str, range(count))) if is_categorical else []
