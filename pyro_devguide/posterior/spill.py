"""A table of draws that may be too large for memory: written by rows, and read by columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from tempfile import SpooledTemporaryFile
from typing import Any

import torch
from torch import Tensor

_IN_MEMORY = 2**27  # Bytes. More go to a temporary file.
_AT_ONCE = 2**22  # Numbers.


class Spill:
    """Use it in a ``with`` block. It holds float64 as it is, and anything else as float32."""

    def __enter__(self) -> Spill:
        self._file: Any = SpooledTemporaryFile(_IN_MEMORY)
        self._rows = 0
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, rows: Tensor) -> None:
        self._dtype = torch.float64 if rows.dtype is torch.float64 else torch.float32
        self._rows, self.width = self._rows + len(rows), rows.shape[1]
        for row in rows:
            self._file.write(row.to("cpu", self._dtype).contiguous().numpy())

    def map_columns(self, summarise: Callable[[Tensor], Mapping[str, Any]]) -> dict[str, Tensor]:
        """Give ``summarise`` all the rows of some columns at a time, and join its results.

        They are written into place, since small results kept between large blocks would stop the
        allocator from reusing those blocks.
        """
        step, whole = max(1, _AT_ONCE // self._rows), {}
        for start in range(0, self.width, step):
            shape = self._rows, min(step, self.width - start)
            block = torch.empty(shape, dtype=self._dtype, device="cpu")
            for number, row in enumerate(block.numpy()):
                self._file.seek(row.itemsize * (number * self.width + start))
                self._file.readinto(row)
            for name, values in summarise(block).items():
                part = torch.as_tensor(values, device="cpu")
                if not start:
                    whole[name] = part.new_empty(self.width)
                whole[name][start : start + step] = part
        return whole
