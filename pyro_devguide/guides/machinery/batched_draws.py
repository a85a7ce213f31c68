"""Many runs of a program as one batch, from a recording that is kept while it holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import pyro
import torch
from torch import Tensor

from pyro_devguide.capture import Uncapturable
from pyro_devguide.capture.guards.traced import guards_for
from pyro_devguide.capture.guards.watch import Guards, same, torch_settings
from pyro_devguide.capture.runtime.base import BAD_VALUE
from pyro_devguide.capture.strict import excuse
from pyro_devguide.errors import first_line
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.vectorized import Vectorized, chunks
from pyro_devguide.rng import borrowed_generators, generator_states


class DrawRecipe(NamedTuple):
    """How to make one draw, for `BatchedDraws` to repeat.

    ``one(given)`` is a run. ``first()`` gives the same sites, each as a batch of one draw.

    Both depend on nothing but what ``roots`` reach, and ``given``: a row of each of ``rows``.
    """

    one: Callable[[Values], Mapping[str, Tensor]]
    first: Callable[[], Values]
    roots: tuple
    rows: Values


class BatchedDraws:
    """Many draws of a guide and a model, by a `Vectorized` that guards keep true.

    ``obstacle`` says why the last call gave nothing.
    """

    def __init__(self) -> None:
        self.obstacle: str | None = None
        self._key: tuple = ()
        self._guards: Sequence[Guards] = ()

    def __reduce__(self) -> tuple:
        return BatchedDraws, ()

    def __call__(self, draws: DrawRecipe, count: int) -> Values | None:
        """None if the draws have to be made one by one. No random number has then been used."""
        layouts = tuple((k, v.shape[1:], v.dtype, v.device) for k, v in draws.rows.items())
        key, rewind = (draws.roots, layouts), generator_states()
        is_known = same(key, self._key) and not any(each.broken() for each in self._guards)
        if not is_known:
            self._key = ()
            with borrowed_generators():  # Outside the `try`, since a fault here is the model's.
                self._shapes = {name: value.shape[1:] for name, value in draws.first().items()}
        try:
            if not is_known:
                self._record(draws)
                self._key = key
            found, self.obstacle = self._draw(list(draws.rows.values()), count), None
        except Exception as error:
            rewind()
            found, self._key = None, ()
            is_expected = isinstance(error, (Uncapturable, *BAD_VALUE))
            self.obstacle = first_line(error) if is_expected else excuse(error)
        return found

    def _record(self, draws: DrawRecipe) -> None:
        def one(*row: Tensor) -> list[Tensor]:
            values = draws.one(dict(zip(draws.rows, row, strict=True)))
            return [values[name] for name in self._shapes]

        runs = Vectorized(one, independent=True)
        record = partial(runs.prepare, [rows[0] for rows in draws.rows.values()])
        roots = {"the model": draws.roots, "the param store": pyro.get_param_store()}
        guards, side_effect = guards_for(roots, record, torch_settings)
        if side_effect or (function := record()) is None:
            raise Uncapturable(side_effect or runs.obstacle)
        self._function = function
        self._guards = guards, Guards([], self._function.inputs.watched)

    @torch.no_grad()
    def _draw(self, rows: Sequence[Tensor], count: int) -> Values:
        found: Values = {}
        start = 0
        for size in chunks(count, self._function.graph.elements):
            own = [each[start : start + size].contiguous() for each in rows]
            outputs, valid = self._function.map(size, own, (), True)
            if not valid.all():
                raise Uncapturable("a draw fails validation, or takes another branch")
            for (name, shape), output in zip(self._shapes.items(), outputs, strict=True):
                if name not in found:
                    found[name] = output.new_empty((count, *shape))
                found[name][start : start + size] = output.reshape(size, *shape)
            start += size
        return found
