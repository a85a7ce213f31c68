"""The progress bar of all long work."""

from typing import Any


def bar(shown: bool | None, title: str, unit: str, **options: Any) -> Any:
    """A ``tqdm`` on standard error: by default, only on a terminal."""
    from tqdm import tqdm

    return tqdm(desc=title, unit=unit, disable=None if shown is None else not shown, **options)
