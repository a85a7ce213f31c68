"""Recognises a model and its data by each site's log density at a few draws."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide.calls import Program
from pyro_devguide.data.sources import Data
from pyro_devguide.model.handlers import Hold, Values
from pyro_devguide.model.kinds import kind_of
from pyro_devguide.model.probes import Broadcasting, init_off_centre
from pyro_devguide.placement import placed
from pyro_devguide.placement.choice import FAULTS
from pyro_devguide.placement.promotion import InFloat64, has_float64
from pyro_devguide.rng import Streams
from pyro_devguide.thresholds import THRESHOLDS

MOST_PARTS = 8
"""Of minibatches, only so many count."""


class Fingerprint(NamedTuple):
    """Each site's log density at a few draws, by which a fit knows its model and data.

    ``terms`` has a row for each of the ``draws``, and a column for each of the ``sites``.
    """

    draws: Values
    sites: list[str]
    terms: Tensor

    @classmethod
    def of(cls, data: Data, draws: Values) -> Fingerprint:
        """``draws`` are those of the latent sites that all rows share."""
        draws = {name: each.detach().cpu() for name, each in draws.items()}
        terms = log_terms(data, draws)
        return cls(draws, list(terms), torch.stack(list(terms.values()), 1))

    def changed_sites(self, data: Data, elsewhere: bool = False) -> list[str]:
        """The sites whose terms are no longer these, beyond any noise of the model's own.

        If the fingerprint may have been taken ``elsewhere``, rounding is allowed for too.
        """
        try:
            now = log_terms(data, self.draws)
        except FAULTS:  # It ran when the fingerprint was taken.
            return self.sites
        then = dict(zip(self.sites, self.terms.T, strict=True))
        gaps = {name: (now[name] - then[name]).abs().max() for name in then if name in now}
        changed = [name for name, gap in gaps.items() if gap > THRESHOLDS.changed_density]
        others: list[dict[str, Any]] = [{"seed": 1}, {"seed": 2}]
        if elsewhere and all(map(has_float64, data.survey.devices)):
            others.append({"model": InFloat64()(data.model)})
        for options in others:
            if changed:
                other = log_terms(data, self.draws, **options)
                changed = [n for n in changed if gaps[n] > 10 * (other[n] - now[n]).abs().max()]
        return [*changed, *sorted(then.keys() ^ now.keys())]


def fingerprint_draws(data: Data) -> int:
    """How many draws to take. Each costs a run of the model in Python."""
    return 3 if len(data.survey.sites) * min(data.part_count, MOST_PARTS) <= 100 else 1


@torch.no_grad()
def log_terms(
    data: Data, draws: Mapping[str, Tensor], model: Program | None = None, seed: int = 0
) -> Values:
    """Each site's log density under each draw, in float64 on the CPU.

    An enumerated site counts with all its values. Other sites that ``draws`` lacks get fixed ones.
    """
    survey, count = data.survey, max(map(len, draws.values()), default=1)
    start = Broadcasting(lambda s: None if kind_of(s) == "enumerated" else init_off_centre(s))
    rows: list[dict[str, Tensor]] = [{} for _ in range(count)]
    for number, row in enumerate(rows):
        held = {name: survey.sites[name].place.move(each[number]) for name, each in draws.items()}
        program = start(Hold(held)(model or data.model))
        if survey.names("enumerated"):
            program = poutine.enum(program, first_available_dim=-1 - survey.plate_nesting)
        for weight, part in itertools.islice(data.parts(), MOST_PARTS):
            with Streams(seed, survey.devices)("terms"), data.bind(part) as call:
                for name, term in _terms(program, call).items():
                    row[name] = row.get(name, 0.0) + weight * term
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def _terms(program: Program, call: Any) -> Values:
    with pyro.validation_enabled(False):
        trace = poutine.trace(placed(program)).get_trace(*call[0], **call[1])
        trace.compute_log_prob(lambda _, site: _is_scored(site))
    sites: Any = trace.nodes.items()
    terms = {name: site["log_prob"] for name, site in sites if "log_prob" in site}
    return {
        name: torch.as_tensor(term).cpu().double().nan_to_num(0.0, 0.0, 0.0).sum()
        for name, term in terms.items()
    }


def _is_scored(site: Any) -> bool:
    return not site_is_subsample(site) and kind_of(site) != "deterministic"
