"""A result as HTML, for a notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

MOST_VALUES = 200
"""With more latent values, a summary would take a moment, and nobody asked for it."""
_MOST_ROWS = 20


def page(problems: Sequence[str], facts: Mapping[str, str], summary: pd.DataFrame | None) -> str:
    """The verdict, then how the fit was made, then the posterior."""
    verdict, colour = "Reliable: this fit passed its checks.", "#15803d"
    if problems:
        verdict, colour = "Not reliable: this fit did not pass its checks.", "#b45309"
    items = "".join(f"<li>{escape(problem)}</li>" for problem in problems)
    details = " · ".join(f"{escape(key)}: {escape(value)}" for key, value in facts.items())
    table = "<p>See <code>summary()</code> for the posterior.</p>"
    if summary is not None:
        table = summary.to_html(max_rows=_MOST_ROWS, float_format="{:.4g}".format, escape=True)
    return (
        f'<div><div style="border-left: 4px solid {colour}; padding-left: 0.8em"><b>{verdict}</b>'
        f"{f'<ul>{items}</ul>' * bool(items)}</div><p>{details}</p>{table}</div>"
    )
