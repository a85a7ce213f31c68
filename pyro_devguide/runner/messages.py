"""What the runner tells its user on standard error."""

import difflib
import os
import sys
from collections.abc import Iterable


class RunError(Exception):
    """A fault that the user can mend. The command prints its message and no traceback."""


class NoValuesError(RunError):
    """A table lacks a column, or has it empty."""


def note(message: str) -> None:
    """Say something that must not pass in silence, but does not stop the run."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK") == "0":  # Say it once.
        print(f"note: {message}", file=sys.stderr, flush=True)


def quoted(value: object, limit: int = 60) -> str:
    """A value as it appears in a message: short, with control characters spelled out."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def listed(names: Iterable[str], limit: int = 16) -> str:
    """Names joined by commas, cut short where there are many."""
    shown = [quoted(name) for name in names]
    rest = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest or "none"


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to ``name``, or else lists the choices."""
    by_case = {choice.casefold(): choice for choice in choices}
    if nearest := difflib.get_close_matches(name.casefold(), by_case, n=1):
        return f"Did you mean {quoted(by_case[nearest[0]])}?"
    return f"The choices are: {listed(by_case.values())}."
