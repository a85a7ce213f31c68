"""Draws, predictions, tables and plots."""

import re

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import pyro_devguide as dg
from pyro_devguide.posterior.tables import group_sites
from tests.support import posteriors

X, Y = posteriors.regression_data()


def grouped(y):
    offset = pyro.sample("offset", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    for i in (10, 2):
        pyro.sample(f"extra_{i}", dist.Normal(float(i), 0.1))
    with pyro.plate("schools/all", y.shape[1]):
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
        total = pyro.deterministic("sum/total", effect + offset.sum(), event_dim=0)
        with pyro.plate("years", len(y)):
            pyro.sample("y", dist.Normal(total, 1.0), obs=y)
    pyro.factor("nothing", torch.tensor(0.0))
    pyro.sample("lone", dist.Normal(offset[0], 1.0), obs=y[0, 0])


@pytest.fixture(scope="module")
def result():
    return dg.fit(grouped, torch.arange(12.0).view(4, 3))


def test_draws_include_deterministic_sites(result):
    draws = result.draws(7)
    assert list(draws) == ["offset", "extra_10", "extra_2", "effect", "sum/total"]
    assert draws["extra_2"].shape == (7,) and not draws["effect"].requires_grad
    total = draws["effect"] + draws["offset"].sum(1, keepdim=True)
    torch.testing.assert_close(draws["sum/total"], total)
    assert list(result.draws(1, sites=["effect"])) == ["effect"]
    with pytest.raises(ValueError, match="'efect'"):
        result.draws(1, sites=["efect"])


def test_summary(result):
    table = result.summary(
        coords={"schools/all": "ABC", "side": ["l", "r"]}, dims={"offset": ["side"]}
    )
    assert list(table.columns) == ["mean", "sd", "5%", "50%", "95%"]
    assert list(table.index[:5]) == ["offset[l]", "offset[r]", "extra[2]", "extra[10]", "effect[A]"]
    assert table.index[-1] == "sum/total[C]"
    assert table.loc["extra[10]"].tolist() == pytest.approx([10, 0.1, 9.836, 10, 10.164], abs=0.012)
    with pytest.raises(ValueError, match="2 labels for 'schools/all'"):
        result.summary(coords={"schools/all": "AB"})


def test_datatree_survives_netcdf(result, tmp_path):
    result.to_datatree(50, coords={"schools/all": "ABC"}).to_netcdf(
        tmp_path / "p.nc", engine="h5netcdf"
    )
    with xr.open_datatree(tmp_path / "p.nc", engine="h5netcdf") as tree:
        posterior = tree["posterior"]
        assert posterior["sum.total"].dims == ("chain", "draw", "schools.all")
        assert posterior["extra"].sel(extra_index=10).mean() == pytest.approx(10, abs=0.1)
        assert list(posterior["schools.all"].values) == ["A", "B", "C"]
        assert posterior.attrs["reliable"] == 1
        assert tree["posterior_predictive"]["y"].dims == ("chain", "draw", "years", "schools.all")
        np.testing.assert_array_equal(tree["observed_data"]["y"], np.arange(12.0).reshape(4, 3))


def test_loss_plot(result):
    ax = result.plot_loss(Figure().subplots())
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), result.losses)


def test_predictions_match_the_closed_form():
    def model(x, y=None):
        weights = pyro.sample("weights", dist.Normal(0.0, 1000.0).expand([3]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ weights, 0.5), obs=y)

    result, exact = dg.fit(model, X, Y), posteriors.regression_posterior(X, Y)
    for x, args in [(X, ()), (10 * X[:4], (10 * X[:4],))]:
        sds = (0.25 + (x @ exact.covariance_matrix * x).sum(1)).sqrt()
        draws = result.predictive(20_000, *args)["y"]
        assert max(posteriors.errors(draws, x @ exact.mean, sds)) < 0.04


def test_python_passes_do_not_grow_with_draws_or_steps():
    calls = []

    def model(y):
        calls.append(1)
        posteriors.random_walk(y)

    result = dg.fit(model, torch.randn(5))
    result.to_datatree(3000)
    few, calls[:] = len(calls), []
    dg.fit(model, torch.randn(5), steps=2000).to_datatree(30_000)
    assert len(calls) <= few + 2 < 35  # Audits of the step come ever more seldom.


def test_only_regular_families_are_stacked():
    shapes = dict.fromkeys(["a_0_0", "a_0_1", "a_1_0", "a_1_1", "b", "b_0", "b_1", "c_1"], ())
    shapes |= {"d_0": (2,), "d_1": (3,), "e_01": (), "e_02": (), "f_0_0": (), "f_1_1": ()}
    groups = group_sites(shapes)
    assert list(groups) == ["a", *list(shapes)[4:]]
    assert groups["a"].indices == [[0, 1], [0, 1]]


def test_sixty_thousand_sites_stack_in_order():
    names = [f"x_{i}" for i in range(60_000)]
    assert group_sites(dict.fromkeys(sorted(names), ()))["x"].members == names


@given(st.sets(st.text("x_012", max_size=6)))
def test_every_site_is_in_exactly_one_variable(names):
    groups = group_sites(dict.fromkeys(names, ()))
    assert sorted(name for each in groups.values() for name in each.members) == sorted(names)


def test_binomial_replicates_are_drawn_quietly(capfd):
    def model(y):
        rate = pyro.sample("rate", dist.Beta(20.0, 20.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Binomial(10, rate), obs=y)

    replicates = dg.fit(model, torch.tensor([3.0, 4.0, 2.0, 3.0])).predictive(4000)["y"]
    exact = dist.BetaBinomial(32.0, 48.0, 10)
    assert replicates.mean().item() == pytest.approx(exact.mean.item(), rel=0.02)
    assert replicates.var().item() == pytest.approx(exact.variance.item(), rel=0.05)
    assert capfd.readouterr().err == ""


def test_figures_and_the_notebook_form(monkeypatch):
    def model(y):
        factor = pyro.sample("<factor>", dist.LKJCholesky(2, 5.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), scale_tril=factor), obs=y)

    monkeypatch.setenv("MPLBACKEND", "agg")
    import matplotlib.pyplot as plt

    result = dg.fit(model, torch.randn(20, 2), refine=True)
    assert list(result.summary().index) == ["<factor>[1, 0]", "<factor>[1, 1]"]
    page = result._repr_html_()
    assert page.index("Reliable") < page.index("&lt;factor&gt;[1, 0]") and "<factor>" not in page
    plots = result.plot_posterior, result.plot_ranks, result.plot_predictive
    titles = [plot().axes[0].get_title() for plot in plots]
    assert re.match(r"<factor>: medians.*<factor>: at 1.*y: \d+% of the data", " ".join(titles))
    with pytest.raises(ValueError, match="no 'z' to plot"):
        result.plot_posterior(["z"])
    plt.close("all")
    with pytest.warns(dg.FitWarning):
        unfinished = dg.fit(model, torch.randn(20, 2), steps=0)
    assert "Not reliable" in unfinished._repr_html_()
    with pytest.raises(ValueError, match="compare chains"):
        unfinished.plot_ranks()
