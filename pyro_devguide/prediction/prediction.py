"""Predictions for new arguments, from the part of a posterior that still applies to them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.data.sources import Data
from pyro_devguide.errors import MODEL_FAULTS, first_line, listed
from pyro_devguide.model.arguments import Array, arrays_in, is_sparse, numbers_of, shape_of
from pyro_devguide.model.handlers import Collect, Values, full_plates
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.model.structure import ARGUMENT
from pyro_devguide.model.survey import Survey
from pyro_devguide.posterior.draws import Sampler, predicted
from pyro_devguide.posterior.labels import check_labels
from pyro_devguide.posterior.replicating import GAUSSIAN, Replication
from pyro_devguide.posterior.sweep import Sweep
from pyro_devguide.prediction.alignment import Alignment, Labels, Source
from pyro_devguide.prediction.coupling import Coupling
from pyro_devguide.prediction.evidence import GivenValues


@dataclass(frozen=True)
class Query:
    """New arguments, and what their user says of them. The sites are the fit's."""

    call: Call
    keep: Collection[str] = ()
    redraw: Collection[str] = ()
    labels: tuple[Labels, Labels] = ({}, {})
    """The fit's, and the new ones."""
    unknown: Mapping[str, Tensor] = field(default_factory=dict)
    """For arguments that are only observed, the rows whose values are placeholders."""


class Prediction:
    """The model on a query's arguments, over all its rows.

    Args:
        as_fitted: Within it, the fit's data are as they were, even if the query reuses them.
    """

    def __init__(
        self,
        sampler: Sampler,
        coupling: Coupling,
        query: Query,
        as_fitted: Callable[[], AbstractContextManager],
    ) -> None:
        fitted, model = sampler.data, sampler.data.user_model
        self._sampler, self._query, self._as_fitted = sampler, query, as_fitted
        self._notes: list[str] = []
        with full_plates():
            self.data = Data(model, query.call, _survey(model, query.call, fitted.call))
        check_labels(
            {k: v for k, v in query.labels[1].items() if not k.startswith(ARGUMENT)}, self.survey
        )
        arrays = {name: _detached(each) for name, each in arrays_in(model, query.call).items()}
        with as_fitted():
            structure = fitted.structure
            redrawn = (name for name in query.redraw if name in structure.sites)
            ignored = structure.responses(redrawn)
            alignment = Alignment(fitted, self.data, arrays, query.labels, ignored)
            _refuse_columns(alignment, self.survey)
            self._sources = self._find_sources(alignment)
            self._guessed = alignment.guessed
            self._note_coupling(alignment, coupling)
        self._kept = {name: source.mask() for name, source in self._sources.items()}

    @property
    def survey(self) -> Survey:
        return self.data.survey

    def notes(self, remedy: str) -> list[str]:
        """What its user should know of the draws so far. ``remedy`` is for units in doubt."""
        guess = (
            f"The entries of {listed(self._guessed)} are taken for new units: they are as many as "
            f"in the fit, but the arguments along them differ. {remedy}"
        )
        return [*[guess] * bool(self._guessed), *self._notes]

    def responses(self) -> list[str]:
        """The sites that are no factors, and were not latent in the fit."""
        known = {*self._sampler.data.survey.names(*LATENT), *self.survey.names("factor")}
        return [name for name in self.survey.sites if name not in known]

    def draw(self, count: int, names: Sequence[str]) -> Values:
        with self._as_fitted():
            wanted = dict.fromkeys(source.site for source in self._sources.values())
            posterior = self._sampler.draws(count, list(wanted))
        held = {name: source.take(posterior[source.site]) for name, source in self._sources.items()}
        found = Values()
        with full_plates():
            for conditioning, entries in self._evidence.passes(names):
                settled = conditioning.draw(count, held) if conditioning else {}
                for name, value in self._forward(count, list(entries), held, settled).items():
                    mask = entries[name]
                    found[name] = value if mask is None else value.where(mask, found[name])
                if conditioning and conditioning.is_in_doubt:
                    self._note_doubt(conditioning.unknowns.names, conditioning.unknowns.evidence)
        return {name: found[name] for name in names}

    @cached_property
    def _elements(self) -> int:
        return 8 * (1 + self.survey.size(*LATENT, "observed", "deterministic"))

    @cached_property
    def _evidence(self) -> GivenValues:
        query = self._query
        return GivenValues(
            self.data,
            self._sampler.guide,
            self._kept,
            query.keep,
            query.redraw,
            query.unknown,
            self._elements,
        )

    def _forward(self, count: int, names: Sequence[str], held: Values, settled: Values) -> Values:
        partly = {n: mask for n, mask in self._kept.items() if n not in settled and not mask.all()}
        query = self._query
        how = Replication(query.redraw, query.keep, partly, self._evidence.placeholders)
        run = partial(predicted, self.data.model, self._sampler.guide, names, how)
        return Sweep(self.data, self._sampler.guide, run).gather(
            count, names, self._elements, held | settled
        )

    def _find_sources(self, alignment: Alignment) -> dict[str, Source]:
        fitted, (keep, redraw) = (
            self._sampler.data,
            map(set, (self._query.keep, self._query.redraw)),
        )
        latent = self.survey.names(*LATENT)
        if lacking := keep & {*latent} - {*fitted.reported(*LATENT)}:
            raise ValueError(f"Site {min(lacking)!r} cannot be kept: it has no posterior or value.")
        sources, lost = {}, []
        for name in latent:
            if name not in redraw and (source := alignment.source(name, name in keep)):
                if self._can_be_completed(name, source):
                    sources[name] = source
                else:
                    lost.append(name)
        if lost:
            self._notes.append(
                f"Only some entries of {listed(lost)} mean what they did in the fit, and a "
                f"{self.survey.sites[lost[0]].family.__name__} cannot be drawn given those, so all "
                "come from the prior. Name the site in redraw= if that is what you want."
            )
        return sources

    def _can_be_completed(self, name: str, source: Source) -> bool:
        """Entries that are not independent must all be there, unless they are jointly normal."""
        node = self._sampler.data.structure.sites[source.site]
        tied = list(zip(source.positions, node.shape, strict=True))[len(node.shape) - node.ties :]
        is_whole = all(np.array_equal(np.sort(each), np.arange(size)) for each, size in tied)
        return is_whole or issubclass(self.survey.sites[name].family, GAUSSIAN)

    def _note_coupling(self, alignment: Alignment, coupling: Coupling) -> None:
        structure = alignment.structure
        for axis in structure.row_axes:
            changed = [
                name
                for name in structure.arguments_on.get(axis, ())
                if _has_new_rows(alignment, name, axis)
            ]
            if changed and (culprit := coupling.culprit(axis, changed, alignment.continues(axis))):
                cause = (
                    "as after x - x.mean(). Compute means and scales before the fit, and pass them "
                    "as arguments."
                    if coupling.culprit(axis, changed, is_forecast=True)
                    else "as in a series, and not on the fitted rows. To go on from those, pass "
                    "them first."
                )
                self._notes.append(
                    f"Each row's prediction depends on the other new rows of {culprit!r}, {cause}"
                )
            sites = structure.latent_on.get(axis, ())
            overridden = {*self._query.keep, *self._query.redraw}
            is_moved = alignment.has_labels(axis) and not alignment.continues(axis)
            if is_moved and not overridden.issuperset(sites) and coupling.is_chain(axis):
                self._notes.append(
                    f"Rows depend on earlier entries of {listed(sites)}, but the new labels do not "
                    "start with the fit's, so the series starts afresh. For a forecast, pass the "
                    "fitted rows followed by the new ones."
                )

    def _note_doubt(self, unknown: Collection[str], given: Collection[str]) -> None:
        note = (
            f"New entries of {listed(unknown)} may not follow the values given for "
            f"{listed(given)}: those have no density under the fit, or too few draws came near "
            "them. Check the values, pass None for them, or fit the model to the new data."
        )
        self._notes += [note] * (note not in self._notes)


def _detached(array: Array) -> Array:
    """A copy that keeps its values while the array itself has those of the fit again."""
    if is_sparse(array):
        return array
    return array.detach() if isinstance(array, Tensor) else copy.copy(array)


def _has_new_rows(alignment: Alignment, name: str, axis: int) -> bool:
    """Whether an argument has changed, and that may have put other rows beside a row."""
    node = alignment.structure.arguments[name]
    if name not in alignment.arguments or axis not in node.dims:
        return False
    (before, now), dim = alignment.arguments[name], node.dims.index(axis)
    if is_sparse(before) or is_sparse(now) or len(shape_of(now)) != len(node.shape):
        return False
    is_resized = shape_of(now)[dim] != node.shape[dim]
    return is_resized or (dim == 0 and not np.array_equal(numbers_of(before), numbers_of(now)))


def _survey(model: Program, call: Call, fitted: Call) -> Survey:
    passed = Collect(observed=True)
    try:
        return Survey.of(passed(model), *call)
    except MODEL_FAULTS as error:
        place = f"after site {[*passed.values][-1]!r}" if passed.values else "before any site"
        raise ValueError(
            f"The model fails on these arguments, {place}: {first_line(error) or type(error)}. "
            f"They have the shapes {_shapes(model, call)}, and those of the fit had "
            f"{_shapes(model, fitted)}."
        ) from error


def _refuse_columns(alignment: Alignment, survey: Survey) -> None:
    """A column in place of a vector would broadcast to a square, with no error."""
    old, new = alignment.structure.sites, survey.sites
    drawn = survey.names(*LATENT, "observed", "deterministic")
    grown = [name for name in drawn if name in old and len(new[name].shape) > len(old[name].shape)]
    for name, arrays in alignment.arguments.items():
        before, now = map(shape_of, arrays)
        if grown and len(now) > len(before) and now[-1] == 1:
            raise ValueError(
                f"Argument {name} has the shape {now}, and had {before} in the fit. That gives "
                f"site {grown[0]!r} the shape {tuple(new[grown[0]].shape)}. Drop its last "
                "dimension."
            )


def _shapes(model: Program, call: Call) -> dict[str, tuple[int, ...]]:
    return {name: shape_of(each) for name, each in sorted(arrays_in(model, call).items())[:10]}
