"""After the fit: ``predict``, ``compare`` and ``load_run``, against closed forms."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import pyro_devguide as dg
from pyro_devguide.runner import commands
from tests.support.project import X, Y

pytestmark = pytest.mark.usefixtures("no_compiler")

MODELS = """
def by_site(day, site, sites, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("sites", sites):
        level = pyro.sample("level", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(level[site] + slope * day, 0.5), obs=y)

def pooled(day, site, sites, y):
    by_site(day, 0 * site, 1, y)
"""
CONFIG = """
model: models.py:by_site
data:
  file: rows.csv
  plate: rows
  row_labels: id
  missing: drop
  skip_lines: 2
  columns: {site: {type: category, count: sites}, day: {type: date, unit: weeks}}
output: out
"""
DAYS, SITES = np.arange(24), np.arange(24) % 2
RESPONSE = (2.0 * SITES + DAYS / 7 + np.cos(5 * DAYS) / 2).round(2)


def design(days, sites):
    return np.c_[np.asarray(days) / 7, np.eye(3)[sites]]


def exact(days, sites):
    """The mean and sd of predictions. The third site has no data."""
    x, new = design(DAYS, SITES), design(days, sites)
    covariance = np.linalg.inv(np.eye(4) / 4 + x.T @ x / 0.25)
    mean = covariance @ x.T @ RESPONSE / 0.25
    return new @ mean, np.sqrt(0.25 + (new @ covariance * new).sum(1))


@pytest.fixture
def fitted(project):
    dates = pd.date_range("2024-02-20", periods=24).date
    rows = zip(dates, np.array(["Åsa", "Bö"])[SITES], RESPONSE, strict=True)
    body = "".join(f"r{i},{day},{site},{y}\n" for i, (day, site, y) in enumerate(rows))
    project.write("rows.csv", f"id,day,site,y\n,[date],[name],[mm]\n{body}")
    project.model(MODELS)
    project.write("config.yaml", CONFIG)
    project.succeeds("run")
    return project


def predict(project, content, *words, name="new.csv"):
    outcome = project.main("predict", project.out, project.write(name, content), *words)
    path = project.out / "predictions.csv"
    return outcome, pd.read_csv(path) if outcome.status == 0 else None


def test_a_project_that_has_moved_still_predicts(fitted):
    moved = fitted.folder / "elsewhere"
    moved.mkdir()
    for name in ("out", "rows.csv", "models.py"):
        shutil.move(fitted.folder / name, moved)
    new = fitted.write("new.csv", "id,day,site\na,2024-03-21,Bö\n")
    assert fitted.main("predict", moved / "out", new).status == 0
    table = pd.read_csv(moved / "out/predictions.csv")
    assert table["y_mean"].tolist() == pytest.approx(exact([30], [1])[0], abs=0.05)


def test_fit_predict_compare_and_reopen(fitted):
    new = "Site;ID;Day\r\nBö;=1+1;21.03.2024\r\nÇa;b;20.02.2024\r\nÅsa;gap;\r\nÅsa;d;13.02.2024\r\n"
    outcome, table = predict(fitted, new.encode("utf-16"))
    assert "no 'Ça' in 'site'" in outcome.err and "in 1 of its rows" in outcome.err
    assert list(table) == ["id", "y_mean", "y_sd", "y_5%", "y_50%", "y_95%"]
    assert table["id"].tolist() == ["'=1+1", "b", "gap", "d"] and table.iloc[2, 1:].isna().all()
    (mean, sd), table = exact([30, 0, -7], [1, 2, 0]), table.dropna()
    assert (abs(table["y_mean"] - mean) / sd).max() < 0.06
    assert (abs(table["y_95%"] - mean - 1.645 * sd) / sd).max() < 0.12
    assert table["y_sd"].tolist() == pytest.approx(sd.tolist(), rel=0.04)

    fitted.succeeds("run", "model=models.py:pooled", "output=worse")
    lines = fitted.main("compare", fitted.folder / "worse", fitted.out).out.splitlines()
    assert [line.split()[0] for line in lines[:3]] == ["run", "out", "worse"]
    x = design(DAYS, SITES)
    precision = np.linalg.inv(4 * x @ x.T + 0.25 * np.eye(24))
    variance = 1 / np.diag(precision)
    terms = -(np.log(2 * np.pi * variance) + (precision @ RESPONSE) ** 2 * variance) / 2
    assert float(lines[1].split()[1]) == pytest.approx(terms.sum(), abs=0.15)
    assert pd.read_csv(fitted.out / "loo.csv")["row"].tolist() == [f"r{i}" for i in range(24)]

    state = torch.get_rng_state()
    slope = dg.load_run(str(fitted.out)).draws(4000)["slope"]
    assert torch.get_rng_state().equal(state)
    assert slope.mean().item() == pytest.approx(np.diff(exact([0, 7], [0, 0])[0])[0], abs=0.01)


def test_other_layouts_are_read_and_faults_are_named(fitted):
    expected = exact([11], [0])[0]
    for content, words in [
        ("id,day,site,y\n,[date],[name],[mm]\na,2024-03-02,Åsa,\n", []),
        ("day\tsite\n2 March 2024\tÅsa\n".encode("cp1252"), []),
        ("day,site\n02/03/2024,Åsa\n", ["data.columns.day.format='%d/%m/%Y'"]),
    ]:
        assert predict(fitted, content, *words)[1]["y_mean"].tolist() == pytest.approx(
            expected, abs=0.04
        )
    for content, words, message in [
        ("day,site\n02/03/2024,Åsa\n", [], "line 2, column 'day': '02/03/2024' is ambiguous"),
        ("day,y\n2024-03-02,1\n", [], "no column 'site'"),
        ("day,site\n2024-03-02,åsa\n", [], "looks like the fit's 'Åsa'"),
        ("day,site\n2024-03-02,Åsa\n", ["--output", fitted.folder / "rows.csv"], "an input"),
    ]:
        assert message in predict(fitted, content, *words)[0].err
    fitted.write("rows.csv", (fitted.folder / "rows.csv").read_text().replace("r3,", "s3,")[:-6])
    with pytest.raises(ValueError, match=r"the data in .*rows.csv changed"):
        dg.load_run(fitted.out)
    fitted.model(MODELS + "\nsyntax error")
    assert "models.py changed" in predict(fitted, "day,site\n2024-03-02,Åsa\n")[0].err
    assert "not a run folder" in fitted.main("compare", fitted.folder, fitted.out).err


def test_a_categorical_site_gets_probabilities_and_the_report_its_checks(project):
    project.model("""
        def regression(kind):
            shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
            with pyro.plate("rows", len(kind)):
                pyro.sample("kind", dist.Categorical(shares), obs=kind)
    """)
    project.write("rows.csv", "kind\n" + "<b>\n" * 11 + "b\n" * 5 + "c\n")
    project.succeeds("run", "data.columns.kind.type=category", "fit.chains=2", "fit.draws=3000")
    tree = dg.load_run(project.out).to_datatree(predictive=False)
    assert tree["posterior"]["shares"].shape == (2, 1500, 3)
    table = predict(project, "kind\nb\nb\n")[1].set_index("row")
    assert list(table) == ["kind_prob_<b>", "kind_prob_b", "kind_prob_c"]
    assert table.loc[2].tolist() == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    report = (project.out / "report.html").read_text()
    headings = (
        "Data against replicates",
        "Influential rows",
        "Prior against posterior",
        "Rank plots",
    )
    assert all(f"<h2>{heading}</h2>" in report for heading in headings)


@pytest.mark.slow
def test_a_loop_over_rows_forecasts_and_a_lagged_response_is_needed(project):
    project.model("""
        def regression(y):
            level = 0.0
            for t in range(len(y)):
                level = pyro.sample(f"level_{t}", dist.Normal(level, 1.0))
                pyro.sample(f"y_{t}", dist.Normal(level, 0.01), obs=y[t])

        def lagged(y):
            memory = pyro.sample("memory", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", len(y)):
                pyro.sample("y", dist.Normal(memory * y.roll(1), 1.0), obs=y)
    """)
    project.write("rows.csv", "t,y\n1,1\n2,2\n3,4\n")
    project.succeeds("run", "data.plate=null")
    table = predict(project, "t,y\n1,1\n2,2\n3,4\n4,\n5,\n")[1]
    assert table["y_mean"].tolist() == pytest.approx([1, 2, 4, 4, 4], abs=0.08)
    assert table["y_sd"].tolist() == pytest.approx([0, 0, 0, 1, 2**0.5], abs=0.06)
    project.succeeds("run", "model=models.py:lagged", "--overwrite")
    assert "no column 'y'" in predict(project, "t,z\n1,1\n")[0].err


@pytest.mark.filterwarnings("default::pyro_devguide.FitWarning")
@pytest.mark.slow
def test_a_likelihood_that_cannot_be_sampled_costs_the_report_one_section(project):
    project.model("""
        def regression(y):
            emissions = dist.Normal(pyro.sample("m", dist.Normal(0.0, 1.0)) + torch.arange(2), 1.0)
            pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), torch.zeros(2, 2), emissions), obs=y)
    """)
    project.write("rows.csv", "y\n0.5\n1.5\n")
    assert "cannot be sampled" in project.succeeds("run", "data.plate=null", "fit.steps=5").err
    assert "against replicates" not in (project.out / "report.html").read_text()


def test_only_a_count_of_rows_follows_the_new_table_and_rows_keep_their_numbers(project):
    project.model("""
        def regression(x, y, n, factor):
            slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
            with pyro.plate("rows", n):
                pyro.sample("y", dist.Normal(factor * slope * x, 0.01), obs=y)
    """)
    project.write("rows.csv", "x,y\n1,2\n2,\n3,6\n4,8\n")
    words = "data.values={n: 3, factor: 3}", "data.missing=drop"
    project.succeeds("run", *words)
    assert pd.read_csv(project.out / "loo.csv")["row"].tolist() == [1, 3, 4]
    assert predict(project, "x\n5\n6\n")[1]["y_mean"].tolist() == pytest.approx([10, 12], abs=0.01)
    assert "earlier fit" in project.succeeds("run", *words, "fit.steps=1", "--overwrite").err


@pytest.mark.slow
def test_runs_on_other_data_are_not_compared(project):
    project.succeeds("run", "fit.steps=5")
    project.write("other.csv", pd.DataFrame({"x": X, "y": Y + 1}).to_csv(index=False))
    project.succeeds("run", "fit.steps=5", "data.file=other.csv", "output=other")
    assert "different data" in project.main("compare", project.out, project.folder / "other").err
    facts = [
        json.loads((project.folder / n / "diagnostics.json").read_text()) for n in ("out", "other")
    ]
    assert facts[0]["loo"]["observed_sha256"] != facts[1]["loo"]["observed_sha256"]


@pytest.mark.filterwarnings("ignore::pyro_devguide.FitWarning")
def test_a_folder_of_the_first_release_predicts_and_compares(project):
    stored = project.folder / "stored"
    shutil.copytree(
        Path(__file__).parents[1] / "released/v0.1", stored, copy_function=shutil.copyfile
    )
    for each in (stored, stored / "run"):
        each.chmod(0o755)
    shutil.copytree(stored / "run", stored / "twin")
    assert project.main("predict", stored / "run", stored / "rows.csv").status == 0
    table, data = (pd.read_csv(stored / name) for name in ("run/predictions.csv", "rows.csv"))
    line = np.polyval(np.polyfit(data["x"], data["y"], 1), data["x"])
    assert table["y_mean"].tolist() == pytest.approx(line.tolist(), abs=0.06)
    assert "twin" in project.main("compare", stored / "run", stored / "twin").out
    assert dg.load_run(stored / "run").steps == 100


def test_given_values_inform_the_others_and_labels_match_rows(project):
    project.model("""
        def regression(reading, y):
            with pyro.plate("rows", len(y)):
                true = pyro.sample("true", dist.Normal(0.0, 3.0))
                pyro.sample("reading", dist.Normal(true, 0.1), obs=reading)
                pyro.sample("y", dist.Normal(true, 0.1), obs=y)
    """)
    project.write("rows.csv", "id,reading,y\na,-2,-2\nb,4,4\n")
    project.succeeds("run", "data.row_labels=id")
    outcome, table = predict(project, "id,reading\nc,1\nb,\nd,\n")
    assert not outcome.err
    assert table["y_mean"].tolist() == pytest.approx([1, 4, 0], abs=0.15)
    assert table["y_sd"].tolist() == pytest.approx([0.14, 0.12, 3], rel=0.06)
    assert predict(project, "z\n1\n2\n")[1]["y_sd"].min() > 2.8


def test_later_rows_of_a_series_are_forecast(project):
    project.model("""
        def regression(y):
            with pyro.plate("rows", len(y)):
                level = pyro.sample("shock", dist.Normal(0.0, 1.0)).cumsum(-1)
                pyro.sample("y", dist.Normal(level, 0.01), obs=y)
    """)
    project.write("rows.csv", "year,y\n2001,1\n2002,2\n2003,4\n")
    project.succeeds("run", "data.row_labels=year")
    outcome, table = predict(project, "year,y\n2002,\n2004,7\n2005,\n")
    assert "2 new ones are taken to come next" in outcome.err
    assert table["y_mean"].tolist() == pytest.approx([2, 4, 7], abs=0.08)
    assert table["y_sd"].tolist() == pytest.approx([0, 1, 1], abs=0.06)


@pytest.mark.slow
def test_compare_numbers_rows_as_the_report_does_and_refits_parameters(project, monkeypatch):
    project.write("rows.csv", "x,y\n0.1,0\n0.2,\n-0.1,0.1\n30,30\n0.1,0.3\n")
    project.model("""
        def trained(x, y):
            with pyro.plate("rows", len(y)):
                pyro.sample("y", dist.Normal(pyro.param("slope", torch.ones(())) * x, 1.0), obs=y)

        def regression(x, y):
            slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
            with pyro.plate("rows", len(y)):
                pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)
    """)
    project.succeeds("run", "data.missing=drop")
    assert pd.read_csv(project.out / "loo.csv").nlargest(1, "pareto_k")["row"].item() == 4
    monkeypatch.setattr(commands, "MAX_REFITS", 0)
    assert "row 4 of y" in project.main("compare", project.out, project.out).err
    words = "data.missing=drop", "model=models.py:trained", "output=trained"
    assert "would flatter" in project.succeeds("run", *words).err
    outcome = project.main("compare", project.folder / "trained", project.out)
    assert "refits" in outcome.err and outcome.out.splitlines()[1].startswith("out")
