"""Which entries of a latent site stand for the same units in a new call as they did in the fit.

Each loop and dimension of a site is judged by the first of these rules that applies:

1. It has labels in both calls: entries are matched by label.
2. It does not line up with the observations: they are kept by position.
3. The fit's arguments along it are the start of the new ones: kept, as for a forecast.
4. It has its old size, and each entry has several observations: kept, as in a panel.
5. They are new units. At the old size that is a guess.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.data.sources import Data
from pyro_devguide.model.arguments import arrays_in, is_sparse, numbers_of, shape_of
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.model.structure import ARGUMENT, Numbered, SiteNode, turns_by_family
from pyro_devguide.posterior.labels import dimensions
from pyro_devguide.posterior.tables import Labels

"""By the name of a dimension, or by `ARGUMENT` and the name of one whose rows they label."""


class Source(NamedTuple):
    """A site of the fit, and for each new entry of each dimension its old position, or -1."""

    site: str
    positions: tuple[np.ndarray, ...]

    def mask(self) -> Tensor:
        kept = torch.ones((), dtype=torch.bool, device="cpu")
        for each in self.positions:
            kept = kept[..., None] & torch.from_numpy(each >= 0)
        return kept

    def take(self, draws: Tensor) -> Tensor:
        """The draws in their new places. New entries get any old one's."""
        for dim, each in enumerate(self.positions, 1):
            if not np.array_equal(each, np.arange(draws.shape[dim])):
                draws = draws.index_select(dim, torch.from_numpy(each.clip(0)).to(draws.device))
        return draws


class _Match(NamedTuple):
    """For each new entry, the fitted one that it stands for."""

    positions: np.ndarray
    is_guess: bool = False


class Alignment:
    """Compares the call of a fit, ``old``, with a ``new`` one. Make it while the fit's data hold.

    Args:
        ignored: Arguments whose new values are placeholders.

    Attributes:
        guessed: The sites whose entries were taken for new units by rule 5 at their old size.
    """

    def __init__(
        self,
        old: Data,
        new: Data,
        arrays: Mapping[str, Any],
        labels: tuple[Labels, Labels],
        ignored: Collection[str],
    ) -> None:
        self.structure, self._new, self._labels = old.structure, new.survey, labels
        before = arrays_in(old.user_model, old.call)
        self.arguments = {
            n: (before[n], arrays[n]) for n in before if n in arrays and n not in ignored
        }
        self.guessed: list[str] = []
        self._names, self._turns = dimensions(old.survey), turns_by_family(new.survey.sites)
        self._latent: dict[str, dict[tuple[int, ...], str]] = {}
        for name in old.reported(*LATENT):
            family, turns = Numbered.of(name)
            if name in self.structure.sites:
                self._latent.setdefault(family, {})[turns] = name
        self._match, self._old_turns = cache(self._match), cache(self._old_turns)  # type: ignore[method-assign]
        self.continues = cache(self.continues)  # type: ignore[method-assign]

    def source(self, name: str, by_position: bool) -> Source | None:
        """Where a new latent site finds its posterior. ``by_position`` overrides rules 2 to 5."""
        family, turns = Numbered.of(name)
        if not (members := self._latent.get(family)):
            return None
        loops = [self._old_turns(family, loop, by_position) for loop in range(len(turns))]
        old_turns = (
            known.get(turn, turn if guess else -1)
            for (known, guess), turn in zip(loops, turns, strict=True)
        )
        site, shape = members.get(tuple(old_turns)), self._new.sites[name].shape
        if site is None or len(shape) != len((node := self.structure.sites[site]).shape):
            return None
        names = [own for own, _ in self._names[site][len(self._names[site]) - len(shape) :]]
        matches = [
            self._match(*each, frozenset(node.axes), by_position)
            for each in zip(node.dims, node.shape, shape, names, strict=True)
        ]
        if any(not match.is_guess and (match.positions < 0).all() for match in matches):
            return None
        if any(guess for _, guess in (*loops, *matches)):
            self.guessed.append(name)
            return None
        return Source(site, tuple(match.positions for match in matches))

    def continues(self, axis: int) -> bool:
        """Whether the fit's arguments and labels along an axis are the start of the new ones."""
        for name in self._labelled.get(axis, {}):
            before, now = (_keys(labels[name]) for labels in self._labels)
            if now[: len(before)] != before:
                return False
        names = (n for n in self.structure.arguments_on.get(axis, ()) if n in self.arguments)
        return all(self._starts_with(name, axis) for name in names)

    def has_labels(self, axis: int) -> bool:
        return axis in self._labelled

    def _old_turns(self, family: str, loop: int, by_position: bool) -> tuple[dict[int, int], bool]:
        """The old turn for each new turn of a loop, and whether it is a guess that none has."""
        site = next(iter(self._latent[family].values()))
        node, structure = self.structure.sites[site], self.structure
        axis, old, new = node.loops[loop], structure.turns[family][loop], self._turns[family][loop]
        names = self._names[site][: len(self._names[site]) - len(node.shape)][::-1]
        own = next((name for name, _ in names[len(node.loops) - 1 - loop :]), "")
        counts_up = old[0] <= 1 and all(t == [*range(old[0], old[0] + len(t))] for t in (old, new))
        are_positions = counts_up or old[-1] <= structure.lengths.get(axis, -1)
        if not (self.has_labels(axis) or (are_positions and structure.is_loop(axis))):
            return dict(zip(old, old, strict=True)), False  # The numbers are names.
        match = self._match(axis, len(old), len(new), own, frozenset(node.axes), by_position)
        pairs = zip(new, match.positions.tolist(), strict=True)
        return {turn: old[position] for turn, position in pairs if position >= 0}, match.is_guess

    def _match(
        self, axis: int, old: int, new: int, own: str, axes: frozenset[int], by_position: bool
    ) -> _Match:
        """For a dimension named ``own``, of a site with all these ``axes``."""
        if (positions := self._by_label(axis, old, new, own)) is not None:
            return _Match(positions)
        if (
            by_position
            or axis not in self.structure.observed_on
            or (new >= old and self.continues(axis))
            or (new == old and self._is_panel(axis, axes))
        ):
            return _Match(np.where(np.arange(new) < old, np.arange(new), -1))
        return _Match(np.full(new, -1), is_guess=new == old)

    def _by_label(self, axis: int, old: int, new: int, own: str = "") -> np.ndarray | None:
        for name in sorted(self._labelled.get(axis, ()), key=lambda name: name != own):
            before, now = (_keys(labels[name]) for labels in self._labels)
            if (len(before), len(now)) == (old, new):
                if len(places := {label: i for i, label in enumerate(before)}) < old:
                    repeated = Counter(before).most_common(1)[0][0]
                    raise ValueError(
                        f"The fit's coords give {repeated!r} to several entries of {name!r}, so "
                        "new labels cannot be matched with them."
                    )
                return np.array([places.get(label, -1) for label in now], dtype=np.int64)
        return None

    @cached_property
    def _labelled(self) -> dict[int, list[str]]:
        """The dimensions along each axis that have new labels."""
        structure = self.structure
        axes = {
            ARGUMENT + name: node.dims[0] for name, node in structure.arguments.items() if node.dims
        }
        for site, names in self._names.items() if self._labels[1] else ():
            own = structure.sites[site].axes if site in structure.sites else ()
            axes.update(zip((name for name, _ in reversed(names)), reversed(own), strict=False))
        axes |= structure.plates
        found: dict[int, list[str]] = {}
        for name in self._labels[1].keys() & axes.keys():
            found.setdefault(axes[name], []).append(name)
        return {axis: sorted(names) for axis, names in found.items()}

    def _starts_with(self, name: str, axis: int) -> bool:
        """In its other dimensions, an argument is compared where both calls have it."""
        node, (before, now) = self.structure.arguments[name], self.arguments[name]
        if is_sparse(before) or is_sparse(now) or len(node.shape) != len(shape_of(now)):
            return before is now
        before, now = numbers_of(before), numbers_of(now)
        for dim, (own, old, new) in enumerate(zip(node.dims, node.shape, now.shape, strict=True)):
            if own == axis and new < old:
                return False
            positions = None if own == axis else self._by_label(own, old, new)
            positions = np.arange(min(old, new)) if positions is None else positions
            known = np.flatnonzero(positions >= 0)
            before, now = before.take(positions[known], dim), now.take(known, dim)
        if before.dtype.kind == now.dtype.kind == "f":
            narrower = min(before.dtype, now.dtype, key=lambda dtype: dtype.itemsize)
            before, now = before.astype(narrower), now.astype(narrower)
        return bool(np.all((before == now) | ((before != before) & (now != now))))

    def _is_panel(self, axis: int, axes: frozenset[int]) -> bool:
        """Whether a site along ``axis`` has several observations for each entry of ``axes``."""
        structure = self.structure
        for name in structure.observed_on[axis]:
            node = structure.sites[name]
            loops = structure.extents(node)[: len(node.loops)]
            sizes = [size for loop, size in loops if structure.is_loop(loop) and loop not in axes]
            sizes += [
                node.shape[dim]
                for dim, own in enumerate(node.dims)
                if own not in axes and self._repeats(name, node, dim, axis)
            ]
            if math.prod(sizes) > 1:
                return True
        return False

    def _repeats(self, name: str, node: SiteNode, dim: int, axis: int) -> bool:
        """Whether a dimension holds repeated observations, and not the features of one."""
        rows = self.structure.row_dims(node)
        if dim < rows or axis in node.dims[rows:]:
            return True
        now = self._new.sites[name].shape if name in self._new.sites else node.shape
        arguments = set(self.structure.arguments_on.get(node.dims[dim], ()))
        has_covariate = bool(arguments - self.structure.all_responses)
        return has_covariate or (len(now) == len(node.shape) and now[dim] != node.shape[dim])


def _keys(labels: Sequence[Any]) -> list[str]:
    return list(map(str, labels))
