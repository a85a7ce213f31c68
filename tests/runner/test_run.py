"""A whole run, and what it leaves in its folder."""

import base64
import hashlib
import io
import json
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
import xarray
import yaml

from tests.support.project import ROOT, X, Y

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))


def test_a_run_reaches_the_conjugate_posterior_and_records_itself(project, device):
    outcome = project.succeeds("run", f"device={device}")
    precision = X @ X + 1 / 10**2
    slope = project.summary().loc["slope"]
    assert slope["mean"] == pytest.approx(X @ Y / precision, abs=0.15 * precision**-0.5)
    assert slope["sd"] == pytest.approx(precision**-0.5, rel=0.1)
    assert list(slope.index) == ["mean", "sd", "5%", "50%", "95%"]
    assert re.search(r"slope +1\.\d\d", outcome.out)

    with xarray.open_datatree(project.out / "posterior.nc") as tree:
        assert dict(tree["posterior"]["slope"].sizes) == {"chain": 1, "draw": 1000}
        assert tree["posterior"]["slope"].mean() == pytest.approx(slope["mean"])
        assert tree["observed_data"]["y"].values == pytest.approx(Y)
    diagnostics = json.loads((project.out / "diagnostics.json").read_text())
    assert diagnostics["reliable"]
    assert (diagnostics["backend"] == "native") == (device.type == "cpu")
    assert len(pd.read_csv(project.out / "losses.csv")) == diagnostics["steps"]
    checkpoint = torch.load(project.out / "checkpoint.pt", weights_only=True)
    assert (checkpoint["format"], checkpoint["step"]) == (1, diagnostics["steps"])
    record = yaml.safe_load((project.out / "resolved.yaml").read_text())["record"]
    table = project.folder / "rows.csv"
    assert record["data_files"] == {str(table): hashlib.sha256(table.read_bytes()).hexdigest()}
    assert record["versions"]["torch"] == torch.__version__


@pytest.mark.slow
def test_the_resolved_config_repeats_the_run_on_a_table_saved_another_way(project):
    project.succeeds("run", "fit.steps=20", "seed=3")
    rows = pd.DataFrame({"Y ": Y, "X": X}).to_csv(sep=";", decimal=",", index=False)
    project.write("rows.csv", f"My rows\r\n\r\n{rows}".encode("utf-16"))
    assert project.main("run", project.out / "resolved.yaml", "output=../again").status == 0
    pd.testing.assert_frame_equal(project.summary("again"), project.summary())


def test_labels_reach_the_results_and_stay_text(project):
    labels = ["<script>alert(1)</script>", "$\\frac$ & 東京"]
    table = pd.DataFrame({"a": X, "b": Y, "y": X + Y, "g": np.resize(labels, 41)})
    project.write("rows.csv", table.to_csv(index=False))
    project.model("""
        def regression(x, g, n, y):
            w = pyro.sample("=1+1", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
            with pyro.plate("g", n):
                a = pyro.sample("<b>/a", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", len(y)):
                pyro.sample("y", dist.Normal(x @ w + a[g], 1.0), obs=y)
    """)
    columns = "{x: {from: [a, b], labels: '=1+1'}, g: {type: category, count: n}}"
    project.succeeds("run", f"data.columns={columns}", "fit.steps=10")
    expected = ["'=1+1[a]", "'=1+1[b]", *(f"<b>/a[{label}]" for label in sorted(labels))]
    assert list(project.summary().index) == expected
    with xarray.open_datatree(project.out / "posterior.nc") as tree:
        assert list(tree["posterior"]["g"].values) == sorted(labels)

    page = (project.out / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page
    assert "<b><b>" not in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    images = [base64.b64decode(s.removeprefix("data:image/svg+xml;base64,")) for s in sources]
    assert labels[1] in "".join("".join(ElementTree.fromstring(i).itertext()) for i in images)


def test_a_label_that_the_terminal_cannot_encode_is_escaped(project, monkeypatch):
    project.write("rows.json", json.dumps({"g": ["Gëntoo", "half \ud83d"], "y": [0.5, 1.5]}))
    project.model("""
        def regression(g, y):
            with pyro.plate("g", 2):
                pyro.sample("y", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)), 1.0), obs=y)
    """)
    # What Python opens under LC_ALL=C with PYTHONUTF8=0.
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", "surrogateescape"))
    data = "data={file: rows.json, columns: {g: {type: category}}}"
    project.succeeds("run", data, "fit.steps=10", "output=résultats")
    shown = sys.stdout.buffer.getvalue().decode()
    assert "a[G\\xebntoo]" in shown
    assert len(set(map(len, shown.splitlines()[:3]))) == 1
    assert list(project.summary("résultats").index) == ["a[Gëntoo]", "a[half \\ud83d]"]


def test_a_poor_fit_says_so_everywhere(project):
    guide = "guide={name: AutoNormal, init_scale: 1e-3}"
    outcome = project.succeeds("run", guide, "optimizer={name: SGD, lr: 1e-9}", "fit.steps=10")
    problems = json.loads((project.out / "diagnostics.json").read_text())["problems"]
    assert problems
    assert all(problem in outcome.err for problem in problems)
    assert "did not pass its checks" in (project.out / "report.html").read_text(encoding="utf-8")


def test_minibatches_count_for_all_the_rows(project):
    project.succeeds("run", "fit.batch_size=10", "fit.steps=600")
    assert project.summary().loc["slope", "sd"] == pytest.approx((X @ X) ** -0.5, rel=0.25)


def test_a_guide_from_the_users_file(project):
    project.write(
        "guides.py",
        """
        import pyro, torch

        def point(x, y):
            pyro.sample("slope", pyro.distributions.Delta(pyro.param("at", torch.tensor(0.0))))
        """,
    )
    project.succeeds("run", "guide=guides.py:point", "fit.steps=400")
    assert project.summary().loc["slope", "mean"] == pytest.approx(X @ Y / (X @ X), abs=0.02)


def test_a_network_is_trained_and_stored(project):
    project.model("""
        class Line(pyro.nn.PyroModule):
            def __init__(self, bias=True):
                super().__init__()
                self.linear = torch.nn.Linear(1, 1, bias=bias)

            def forward(self, x, y):
                with pyro.plate("rows", len(y)):
                    pyro.sample("y", dist.Normal(self.linear(x)[:, 0], 1.0), obs=y)
    """)
    overrides = "model={name: models.py:Line, bias: no}", "data.columns.x=[x]", "dtype=float64"
    project.succeeds("run", *overrides)
    (weight,) = torch.load(project.out / "parameters.pt", weights_only=True).values()
    assert weight.dtype == torch.float64
    assert weight.item() == pytest.approx(X @ Y / (X @ X), abs=0.01)


def test_the_starter_runs_and_is_never_overwritten(project):
    start = project.folder / "my start"
    assert project.main("init", start).status == 0
    assert project.main("run", start / "config.yaml", "fit.steps=50").status == 0
    assert project.summary(start / "out").loc["slope", "mean"] == pytest.approx(2, abs=0.1)
    assert "already holds config.yaml" in project.main("init", start).err


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_is_valid(project, config):
    outcome = project.main("check", config)
    assert outcome.status == 0, outcome.err


def test_eight_schools(project):
    assert (
        project.main("run", ROOT / "configs/eight_schools.yaml", f"output={project.out}").status
        == 0
    )
    # Given tau, everything is Gaussian, so one integral over tau gives the exact mean of mu.
    table, tau = pd.read_csv(ROOT / "examples/data/eight_schools.csv"), np.linspace(0, 200, 20001)
    weights, y = 1 / (table["sigma"].to_numpy() ** 2 + tau[:, None] ** 2), table["y"].to_numpy()
    precision = weights.sum(1) + 1 / 25
    mu = weights @ y / precision
    evidence = np.sqrt(weights.prod(1) / precision) * np.exp(
        (mu**2 * precision - weights @ y**2) / 2
    )
    exact = np.average(mu, weights=evidence / (1 + (tau / 5) ** 2))
    assert project.summary().loc["mu", "mean"] == pytest.approx(exact, abs=0.5)
    assert "effect[A]" in project.summary().index


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_runs(project, config):
    outcome = project.main("run", config, f"output={project.out}")
    assert outcome.status == 0, outcome.err
    assert list(project.out.rglob("report.html"))


@pytest.mark.parametrize(
    ("law", "is_ordered"),
    [
        ("dist.OrderedLogistic(slope * x, torch.tensor([-1.0, 1.0]))", True),
        ("dist.Binomial(2, logits=slope * x)", True),
        ("dist.Categorical(logits=slope * x[:, None] * torch.randn(3))", False),
    ],
)
def test_an_ordered_likelihood_needs_the_order_of_its_labels(project, law, is_ordered):
    project.model(f"""
        def regression(x, y):
            slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", len(y)):
                pyro.sample("y", {law}, obs=y)
    """)
    project.write("rows.csv", "x,y\n1,Low\n2,Medium\n3,High\n")
    category = "data.columns.y.type=category"
    if is_ordered:
        assert "under data.columns.y.levels" in project.refusal(category)
    project.succeeds("check", category, *["data.columns.y.levels=[Low,Medium,High]"] * is_ordered)
    project.write("rows.csv", "x,y\n1,1 low\n2,2 medium\n3,3 high\n")
    project.succeeds("check", category)
