"""Self-contained HTML pages for a run and for a sweep. They load nothing and run no script."""

import base64
from collections.abc import Callable, Mapping
from html import escape
from importlib.resources import files
from typing import Any

import pandas as pd

from pyro_devguide.runner import plots

MAX_PLOTS = 24
MAX_TABLE_ROWS = 500


def run_report(
    title: str,
    diagnostics: Mapping[str, Any],
    plot_loss: Callable[[Any], object],
    posterior: Any,
    summary: pd.DataFrame,
    resolved: str,
) -> str:
    """Diagnostics, the loss curve, the posterior and the config that led to them."""
    loss = plots.svg(lambda figure: plot_loss(figure.subplots()), 11, 2.8)
    sizes = {name: posterior.variables[name].size for name in posterior.data_vars}
    figures = []
    for name in _plotted(sizes):
        image, caption = plots.posterior_plot(posterior[name])
        heading = f"<figcaption><b>{escape(name)}</b> {caption}</figcaption>"
        figures.append(f"<figure>{heading}{_image(image, f'Posterior of {name}')}</figure>")
    return _page(
        title,
        _verdict(diagnostics),
        _facts(diagnostics),
        f"<h2>Loss</h2>{_image(loss, 'Loss by step')}",
        "<h2>Posterior</h2>",
        _cut_short(MAX_PLOTS, len(sizes), "variables", "posterior.nc"),
        f'<div class="plots">{"".join(figures)}</div>',
        "<h2>Summary</h2>",
        _cut_short(MAX_TABLE_ROWS, len(summary), "rows", "summary.csv"),
        _table(summary.head(MAX_TABLE_ROWS).reset_index()),
        f"<h2>Config</h2><pre>{escape(resolved)}</pre>",
    )


def sweep_report(title: str, table: pd.DataFrame) -> str:
    """One plot and one table that compare the runs."""
    plot = _image(plots.sweep_plot(table), "ELBO, Pareto k and time of each run")
    return _page(title, plot, _table(table.drop(columns="run")))


def shown(value: Any) -> str:
    """A value as a table shows it."""
    if value is None or (isinstance(value, float) and pd.isna(value)):
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.2f}" if 10 <= abs(value) < 1e9 else f"{value:#.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _plotted(sizes: Mapping[str, int]) -> list[str]:
    """The first variables and the largest, in the model's order."""
    names = [name for name in sizes if sizes[name]]
    first, rest = names[: MAX_PLOTS // 2], names[MAX_PLOTS // 2 :]
    largest = set(sorted(rest, key=lambda name: -sizes[name])[: MAX_PLOTS // 2])
    return first + [name for name in rest if name in largest]


def _verdict(diagnostics: Mapping[str, Any]) -> str:
    problems = "".join(f"<li>{escape(problem)}</li>" for problem in diagnostics["problems"])
    kind, text = ("good", "passed") if diagnostics["reliable"] else ("poor", "did not pass")
    return f'<div class="{kind}"><b>This fit {text} its checks.</b><ul>{problems}</ul></div>'


def _facts(diagnostics: Mapping[str, Any]) -> str:
    titles = {
        "method": "Draws",
        "guide": "Guide",
        "converged": "Converged",
        "pareto_k": "The guide's Pareto k (good below 0.7)",
        "elbo": "ELBO",
        "steps": "Steps",
        "seconds": "Seconds",
    }
    facts = (
        f"<div><dt>{title}</dt><dd>{escape(shown(diagnostics.get(key)))}</dd></div>"
        for key, title in titles.items()
    )
    return f"<dl>{''.join(facts)}</dl>"


def _cut_short(limit: int, count: int, things: str, file: str) -> str:
    return f"<p>Showing {limit} of {count:,} {things}. All are in {file}.</p>" * (count > limit)


def _image(svg: str, description: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'


def _table(table: pd.DataFrame) -> str:
    markup = table.map(shown).to_html(index=False, border=0, escape=True, justify="unset")
    return f'<div class="table">{markup}</div>'


def _page(title: str, *parts: str) -> str:
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    head = (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{style}</style></head>"
    )
    return "\n".join([head, f"<body><h1>{escape(title)}</h1>", *parts, "</body></html>\n"])
