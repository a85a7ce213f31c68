"""Whether a model's rows depend on each other, found by changing some and watching the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide.calls import Call
from pyro_devguide.data.sources import Data
from pyro_devguide.errors import MODEL_FAULTS, raise_if_machine_fault
from pyro_devguide.model.arguments import Array, is_sparse, taken, with_arrays
from pyro_devguide.model.handlers import Hold, Values, full_plates
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.model.probes import Starting, init_shifted
from pyro_devguide.model.structure import SiteNode
from pyro_devguide.model.terms import Entries
from pyro_devguide.placement import placed
from pyro_devguide.rng import private_rng


class Coupling:
    """Runs the model on the data of its fit, and remembers the answers."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self._answers: dict[Any, Any] = {}

    def culprit(self, axis: int, arguments: Collection[str], is_forecast: bool) -> str | None:
        """One of the ``arguments`` through which a row's density depends on other rows.

        A forecast has the rows before it, so there only the later ones count. Nor do earlier
        responses, which a lag is meant to use.
        """
        key = axis, tuple(arguments), is_forecast
        if key not in self._answers:
            self._answers[key] = next(self._culprits(axis, arguments, is_forecast), None)
        return self._answers[key]

    def is_chain(self, axis: int) -> bool:
        """Whether a row depends on the latent entries of earlier rows, as in a random walk."""
        if axis not in self._answers:
            self._answers[axis] = self._is_chain(axis)
        return self._answers[axis]

    def _culprits(self, axis: int, arguments: Collection[str], is_forecast: bool) -> Iterator[str]:
        structure, before = self.data.structure, self._run(self.data.call)[0]
        rows = structure.lengths[axis]
        trials = [(arguments, kept) for kept in sorted({1, rows // 2})]
        if not is_forecast:
            trials.append((set(arguments) - structure.all_responses, -(rows // 2)))
        for names, kept in trials if rows > 1 else ():
            if names and self._moves(before, axis, names, kept) is not False:
                families: dict[str, list[str]] = {}
                for name in sorted(names):
                    families.setdefault(structure.arguments[name].family, []).append(name)
                yield from (f[0] for f in families.values() if self._moves(before, axis, f, kept))

    def _moves(self, before: Values, axis: int, names: Collection[str], kept: int) -> bool | None:
        """Whether the first ``kept`` rows, or the last, notice if the rest become copies of one.

        None if the model does not run on such data.
        """
        data, rows = self.data, self.data.structure.lengths[axis]
        order = np.arange(rows)
        order = (
            np.where(order < kept, order, 0)
            if kept > 0
            else np.where(order < rows + kept, rows - 1, order)
        )

        def change(name: str, array: Array) -> Array:
            node = data.structure.arguments[name]
            for dim, extent in enumerate(zip(node.dims, node.shape, strict=True)):
                if name in names and extent == (axis, rows) and not is_sparse(array):
                    array = taken(array, order, dim)
            return array

        try:
            with np.errstate(all="ignore"):
                after = self._run(with_arrays(data.user_model, data.call, change))[0]
        except MODEL_FAULTS as error:
            raise_if_machine_fault(error)
            return None
        if _shapes(after) != _shapes(before):
            return None

        def watched(position: Tensor, size: int) -> Tensor:
            # A site with fewer entries than there are rows may have skipped any of them.
            return (
                position < kept - max(0, rows - size)
                if kept > 0
                else (position >= rows + kept) & (position < rows)
            )

        return self._differ(before, after, axis, watched)

    def _is_chain(self, axis: int) -> bool:
        structure = self.data.structure
        latent = {name: structure.sites[name] for name in structure.latent_on.get(axis, ())}
        if any(axis in node.dims[len(node.dims) - node.ties :] for node in latent.values()):
            return True
        if not latent:
            return False
        before, values = self._run(self.data.call)
        others = self._run(self.data.call, pick=0)[1]
        for name, node in latent.items():
            position, size = self._positions(node, axis, len(node.shape))
            values[name] = others[name].where(
                (position < size // 2).to(others[name].device), values[name]
            )
        after = self._run(self.data.call, held=values)[0]
        return self._differ(before, after, axis, lambda position, size: position >= size // 2)

    def _differ(self, before: Values, after: Values, axis: int, watched: Any) -> bool:
        for name in before.keys() & after.keys():
            node, terms = self.data.structure.sites[name], before[name]
            if axis in node.axes[: len(node.axes) - node.ties] and terms.shape == after[name].shape:
                same = terms.isclose(after[name], 0.0, 0.0, equal_nan=True).cpu()
                if (~same & watched(*self._positions(node, axis, terms.dim()))).any():
                    return True
        return False

    def _positions(self, node: SiteNode, axis: int, rank: int) -> tuple[Tensor, int]:
        """Where a site's entries lie on an axis, and its size there."""
        if axis in node.loops:
            turns = self.data.structure.turns[node.family][loop := node.loops.index(axis)]
            return torch.tensor(node.turns[loop] - turns[0], device="cpu"), turns[-1] - turns[0] + 1
        size = node.shape[dim := node.dims.index(axis)]
        return torch.arange(size, device="cpu").view(-1, *[1] * (rank - dim - 1)), size

    @torch.no_grad()
    def _run(self, call: Call, pick: int = -1, held: Values | None = None) -> tuple[Values, Values]:
        """The terms of every site, and the latent values."""
        data, structure = self.data, self.data.structure
        start = Starting(init_shifted(data.survey.init, partial(_uneven, pick), pick))
        model = poutine.trace(placed(start(Hold(held or {})(data.user_model))))
        with poutine.block(), full_plates(), pyro.validation_enabled(False), private_rng(seed=0):
            nodes: Any = model.get_trace(*call[0], **call[1]).nodes
            scored = (n for n in (*structure.likelihood, *structure.names(*LATENT)) if n in nodes)
            terms = {name: Entries.of(nodes[name]).log_prob() for name in scored}
        return terms, {n: nodes[n]["value"] for n in structure.names(*LATENT) if n in nodes}


def _uneven(pick: int, free: Tensor) -> Tensor:
    """Not zero, at which a coefficient would hide what it scales."""
    return free + 0.5 + 0.2 * pick + 0.1 * torch.rand_like(free)


def _shapes(values: Values) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in values.items()}
