"""Self-contained HTML pages for a run and for a sweep. They load nothing and run no script."""

import base64
from collections.abc import Callable, Iterable, Mapping
from html import escape
from importlib.resources import files
from typing import Any

import pandas as pd

from pyro_devguide.fitting import FitResult
from pyro_devguide.fitting.plots import MAX_PANELS, SIZE, height_of, most_telling
from pyro_devguide.runner import plots

MAX_CHECK_PLOTS = 6
MAX_INFLUENTIAL = 20
MAX_TABLE_ROWS = 500


def run_report(
    title: str,
    diagnostics: Mapping[str, Any],
    result: FitResult,
    tree: Any,
    loo: pd.DataFrame | None,
    summary: pd.DataFrame,
    resolved: str,
) -> str:
    """The verdict, checks of the model, the posterior, and the config that led to them."""
    posterior = tree["posterior"].to_dataset()
    sizes = {name: posterior.variables[name].size for name in posterior.data_vars}
    names, priors = most_telling(sizes), "prior" in tree
    figures = (_panel(result.plot_posterior, n, tree, height_of(posterior[n])) for n in names)
    loss = plots.svg(lambda figure: result.plot_loss(figure.subplots()), *SIZE)
    return _page(
        title,
        _verdict(diagnostics, loo),
        _facts(diagnostics),
        _replicates(result, tree),
        _influential(diagnostics, loo),
        f"<h2>{'Prior against posterior' if priors else 'Posterior'}</h2>",
        "<p>The posterior is blue and the prior grey. Where they agree, the data said little.</p>"
        * priors,
        _cut_short(MAX_PANELS, len(sizes), "variables", "posterior.nc"),
        _grid(figures),
        _ranks(result, tree, names) if posterior.sizes.get("chain", 1) > 1 else "",
        "<h2>Summary</h2>",
        _cut_short(MAX_TABLE_ROWS, len(summary), "rows", "summary.csv"),
        _table(summary.head(MAX_TABLE_ROWS).reset_index()),
        "<h2>Training</h2>",
        _grid([_figure("Loss", loss, "of the guide, by step")]),
        f"<h2>Config</h2><pre>{escape(resolved)}</pre>",
    )


def _replicates(result: FitResult, tree: Any) -> str:
    if "posterior_predictive" not in tree:
        return ""
    names = [name for name, values in tree["observed_data"].data_vars.items() if values.size > 1]
    figures = [_panel(result.plot_predictive, name, tree) for name in names[:MAX_CHECK_PLOTS]]
    return bool(figures) * (
        "<h2>Data against replicates</h2><p>The data are black. Each blue line is a data set that "
        "the fitted model simulated. If the data stand out from them, the model misses something."
        f"</p>{_grid(figures)}"
    )


def _influential(diagnostics: Mapping[str, Any], loo: pd.DataFrame | None) -> str:
    if loo is None or not diagnostics["loo"]:
        return ""
    limit, high = diagnostics["loo"]["k_threshold"], _high(diagnostics, loo)
    text = "Leave-one-out (LOO) finds no row that sways the fit"
    if len(high):
        text = (
            f"Leave-one-out (LOO) finds that {len(high):,} of {len(loo):,} observations sway the "
            "fit. Look at them for errors. That is usual if each row has its own latent value"
        )
    plot = _figure("Pareto k", plots.influence_plot(loo["pareto_k"], limit), "of each observation")
    return "".join(
        [
            f"<h2>Influential rows</h2><p>{text}.</p>{_grid([plot])}",
            _cut_short(MAX_INFLUENTIAL, len(high), "rows", "loo.csv"),
            _table(high.nlargest(MAX_INFLUENTIAL, "pareto_k")) if len(high) else "",
        ]
    )


def _high(diagnostics: Mapping[str, Any], loo: pd.DataFrame) -> pd.DataFrame:
    return loo[loo["pareto_k"] > diagnostics["loo"]["k_threshold"]]


def _ranks(result: FitResult, tree: Any, names: list[str]) -> str:
    figures = (_panel(result.plot_ranks, name, tree) for name in names[:MAX_CHECK_PLOTS])
    return (
        "<h2>Rank plots</h2><p>Each row shows where one chain's draws rank among all. Rows are "
        f"about level if the chains agree.</p>{_grid(figures)}"
    )


def _panel(plot: Callable[..., Any], name: str, tree: Any, height: float = SIZE[1]) -> str:
    return _figure(name, *plots.panel(plot, name, tree, height))


def _figure(name: str, svg: str, caption: str) -> str:
    heading = f"<figcaption><b>{escape(name)}</b> {escape(caption)}</figcaption>"
    return f"<figure>{heading}{_image(svg, f'{name}: {caption}')}</figure>"


def _grid(figures: Iterable[str]) -> str:
    return f'<div class="plots">{"".join(figures)}</div>'


def sweep_report(title: str, table: pd.DataFrame) -> str:
    """One plot and one table that compare the runs."""
    plot = _image(plots.sweep_plot(table), "LOO, ELBO, Pareto k and time of each run")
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


def _verdict(diagnostics: Mapping[str, Any], loo: pd.DataFrame | None) -> str:
    problems = "".join(f"<li>{escape(problem)}</li>" for problem in diagnostics["problems"])
    kind, text = "poor", "<b>This fit did not pass its checks.</b> Do not rely on its numbers yet."
    if diagnostics["reliable"]:
        kind = "good"
        text = (
            "<b>This fit passed its checks.</b> Its numbers describe the model's posterior. "
            "Whether the model suits the data is for the plots below to show."
        )
        if loo is not None and diagnostics["loo"] and (count := len(_high(diagnostics, loo))):
            text += f" Some observations sway it: {count:,} of {len(loo):,}."
    return f'<div class="{kind}">{text}<ul>{problems}</ul></div>'


def _facts(diagnostics: Mapping[str, Any]) -> str:
    titles = {
        "method": "Draws",
        "guide": "Guide",
        "converged": "Converged",
        "pareto_k": "Pareto k of the guide",
        "elbo": "ELBO",
        "density_dtype": "Computed in",
        "steps": "Steps",
        "seconds": "Seconds",
    }
    if diagnostics["method"] == "mcmc":  # The guide's faults no longer bear on the draws.
        del titles["pareto_k"]
    values = {title: shown(diagnostics[key]) for key, title in titles.items()}
    if loo := diagnostics["loo"]:
        values["LOO elpd (higher is better)"] = f"{shown(loo['elpd'])} ± {shown(loo['se'])}"
    facts = (f"<div><dt>{key}</dt><dd>{escape(value)}</dd></div>" for key, value in values.items())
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
