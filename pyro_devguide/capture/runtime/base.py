"""What a captured function needs from a way of running its graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from pyro_devguide.errors import raise_if_machine_fault

BAD_VALUE = (RuntimeError, IndexError)
"""What an operator raises if it meets a bad value before validation can. Writes come later.

Running out of memory is among them, so a handler begins with `raise_if_machine_fault`.
"""


class Unavailable(Exception):
    """A back end cannot serve here, through no fault of ours. The message says why."""


class Backend(ABC):
    """A way of running a flat graph."""

    name: str
    description: str  # It completes "Steps are captured and ...".
    no_cuda_graph: str | None = None  # On an accelerator, why a run is not a single launch.

    @abstractmethod
    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run the graph on its inputs. The next run may overwrite the results."""

    def repeat(
        self,
        tensors: Sequence[Tensor],
        rows: Mapping[int, Tensor],
        results: Sequence[Tensor],
        start: int,
    ) -> int:
        """Fill ``results`` from row ``start`` on, with one run for each row.

        ``rows`` has, for some inputs, the contents for each run. Returns the row at which a run
        met a bad value, or else the number of rows.
        """
        for run in range(start, len(results[0])):
            for slot, contents in rows.items():
                tensors[slot].copy_(contents[run])
            try:
                outputs = self(tensors)
            except BAD_VALUE as error:
                raise_if_machine_fault(error)
                return run
            for result, output in zip(results, outputs, strict=True):
                result[run] = output
        return len(results[0])


class Compilation(ABC):
    """A way to do better than replay, and its rough cost in microseconds."""

    cost: float
    cold_cost: float  # With nothing in the compiler's cache.
    is_quick = False  # Whether it costs about as much as the capture did.
    calls_native_code = False  # Then a replay is compiled in part, and there is less to gain.

    @abstractmethod
    def backends(self, tensors: Sequence[Tensor]) -> Iterable[Backend]:
        """Each is faster than the last. May raise `Unavailable` at any point."""
