"""Learns which parts of a large array or table a function reads, so that only those are guarded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from pyro_devguide.capture.guards.contents import LARGE, contents, is_table, size_of
from pyro_devguide.capture.guards.watch import WRITERS, Gauge, Slot

Path = tuple[Callable[[Any], Any], ...]

_MOST_PARTS = 64
_BYTES_FOR_AN_ITEM = 30
_DESCRIPTIONS = {"shape", "ndim", "size", "dtype", "nbytes"}
_INDEXERS = {"iloc", "loc", "iat", "at", "values"}


class Peephole:
    """Stands in for ``target`` and notes each part that is taken. Any other use takes them all."""

    def __init__(self, target: Any, parts: list[Path], path: Path = ()) -> None:
        vars(self).update(_target=target, _parts=parts, _path=path)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._target)  # For `isinstance`.

    def _take(self, *steps: Callable) -> Any:
        self._parts.append((*self._path, *steps) if steps else ())
        return _follow(steps, self._target)

    def __len__(self) -> int:
        return self._take(len)

    def __getitem__(self, key: Any) -> Any:
        if any(isinstance(each, Tensor) for each in (key if type(key) is tuple else [key])):
            return self._take()[key]
        return self._take(itemgetter(key))

    def __iter__(self) -> Iterator:
        return iter(self._take())

    def __getattr__(self, name: str) -> Any:
        target, step = self._target, attrgetter(name)
        if name in _INDEXERS and is_table(target):
            return Peephole(step(target), self._parts, (*self._path, step))
        is_column = is_table(target) and name in getattr(target, "columns", ())
        if name in _DESCRIPTIONS or (is_column and not hasattr(type(target), name)):
            return self._take(step)
        step(target)  # An attribute that it lacks is no reason to guard it all.
        return step(self._take())

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._take(), name, value)


def _follow(path: Sequence[Callable], item: Any) -> Any:
    for step in path:
        item = step(item)
    return item


def _part(path: Path, whole: Any) -> Any:
    try:
        return contents(_follow(path, whole))
    except (LookupError, AttributeError):
        return None


class Probe:
    """A trial run's stand-ins for large arrays, which note the parts that it reads.

    For the large items among ``watched`` that can be replaced on each of their ``routes``.

    ``arguments`` are routes that the caller replaces.
    """

    def __init__(
        self, watched: Sequence[Slot | Gauge], routes: Mapping[int, int], arguments: Sequence[Any]
    ) -> None:
        self._watched = watched
        large = {
            id(w.holder): w.holder for w in watched if w.read is contents and weight(w) >= LARGE
        }
        slots = (w for w in watched if isinstance(w, Slot) and w.read in WRITERS)
        self._slots = [slot for slot in slots if id(slot.value) in large]
        replaced = [*(id(slot.value) for slot in self._slots), *map(id, arguments)]
        self.peepholes = {
            key: Peephole(item, [])
            for key, item in large.items()
            if replaced.count(key) == routes[key]
        }

    @contextmanager
    def in_slots(self) -> Iterator[None]:
        with ExitStack() as undo:
            for read, holder, key, value, *_ in self._slots:
                WRITERS[read](holder, key, self.peepholes.get(id(value), value))
                undo.callback(WRITERS[read], holder, key, value)
            yield

    def narrowed(self) -> list[Slot | Gauge]:
        """``watched``, with a gauge for each part that was taken in place of that for the whole."""
        found: list[Slot | Gauge] = []
        for each in self._watched:
            peephole = self.peepholes.get(id(each.holder)) if each.read is contents else None
            paths = [()] if peephole is None else peephole._parts
            if () in paths or len(paths) > _MOST_PARTS:
                found.append(each)
                continue
            for read in (partial(_part, path) for path in dict.fromkeys(paths)):
                found.append(Gauge(read, each.holder, read(each.holder), each.name, each.users))
        return found


def weight(watched: Slot | Gauge) -> int:
    """How many bytes a check reads, or could in its time, if it reads a whole container."""
    if isinstance(watched, Gauge) and isinstance(watched.value, list | frozenset):
        return _BYTES_FOR_AN_ITEM * len(watched.value)
    return size_of(watched.holder) if watched.read is contents else 0
