"""How much a data file may hold, so that a small file never costs gigabytes."""

from pathlib import Path

from pyro_devguide.runner.messages import RunError
from pyro_devguide.runner.schema import LimitsSpec

# A value takes this many bytes once it is read, however few it takes in the file.
VALUE_BYTES = 8


class Limits:
    """The limits on one file."""

    def __init__(self, path: Path, spec: LimitsSpec) -> None:
        self.path, self.rows, self.columns = path, spec.rows, spec.columns
        # Real tables shrink to a fifth or a twentieth, and a run of one value to a thousandth.
        by_size = min(max(100 * path.stat().st_size // 10**6, 100), 4000)
        self.size = (spec.megabytes or by_size) * 10**6

    def check(self, *, rows: int = 0, columns: int = 0, size: int = 0) -> None:
        """Refuse the file if it has this many rows, columns or unpacked bytes."""
        for found, limit, what, key in [
            (rows, self.rows, f"{self.rows:,} rows", "rows"),
            (columns, self.columns, f"{self.columns:,} columns", "columns"),
            (size, self.size, f"{self.size // 10**6:,} MB once unpacked", "megabytes"),
        ]:
            if found > limit:
                raise RunError(
                    f"{self.path} passes the limit of {what}. If it is meant to be so large, "
                    f"raise data.limits.{key}."
                )
