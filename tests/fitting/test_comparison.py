"""Log-likelihoods and leave-one-out estimates, against closed forms."""

import re

import pyro
import pyro.distributions as dist
import pytest
import torch
from arviz_stats.base import array_stats

import pyro_devguide as dg
from pyro_devguide.fitting.checks import psis
from pyro_devguide.posterior import spill
from tests.support.posteriors import close, exact_fit

Y = torch.tensor([0.3, 1.9, 1.1, -0.4, 2.6, 0.8, 1.4, 0.1, 1.7, 0.9, 1.2, 2.0])


def mean_model(y, seen=None, noise=1.0, batch=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y), subsample_size=batch) as rows:
        mask = None if seen is None else seen[rows]
        with pyro.poutine.mask(mask=True if mask is None else mask):
            pyro.sample("y", dist.Normal(mean, noise), obs=y[rows])


def exact(y, noise=1.0):
    precision = 1 / 4 + (len(y) - 1) / noise**2
    mean = (y.sum() - y) / noise**2 / precision
    return dist.Normal(mean, (noise**2 + 1 / precision) ** 0.5).log_prob(y)


@pytest.fixture(scope="module")
def result():
    return dg.fit(mean_model, Y)


@pytest.mark.parametrize("options", [{}, {"refine": True}, {"kwargs": {"batch": 5}}], ids=str)
def test_loo_is_that_of_refitting_without_each_row(options):
    loo = dg.fit(mean_model, Y, **options).loo()
    torch.testing.assert_close(loo.pointwise.float(), exact(Y), atol=0.03, rtol=0)
    assert loo.elpd == pytest.approx(exact(Y).sum().item(), abs=0.1)
    assert loo.se == pytest.approx((12 * exact(Y).var(correction=0)).sqrt().item(), rel=0.03)
    assert loo.pareto_k.shape == (12,) and loo.pareto_k.max() < 0.5


def test_a_guide_that_is_off_is_corrected_for():
    def guide(y):
        loc = pyro.param("loc", torch.tensor(0.7))
        pyro.sample("mean", dist.Normal(loc, 0.6))

    with pytest.warns(dg.FitWarning):
        result = dg.fit(mean_model, Y, guide=guide, steps=0)
    assert result.loo(20_000).elpd == pytest.approx(exact(Y).sum().item(), abs=0.1)


def test_a_point_estimate_has_no_loo():
    with pytest.warns(dg.FitWarning):
        result = dg.fit(mean_model, Y, guide=dg.AutoDelta, steps=0)
    with pytest.raises(ValueError, match="point estimate"):
        result.loo()


def test_many_rows_go_through_a_file_and_in_blocks(monkeypatch):
    monkeypatch.setattr(spill, "_IN_MEMORY", 1000)
    monkeypatch.setattr(spill, "_AT_ONCE", 200_000)
    y = 1 + 30 * torch.randn(3000)
    y[:2900] = y.mean()  # These rows hardly sway the fit, and so share one set of weights.
    loo = dg.fit(mean_model, y, kwargs={"noise": 30.0}).loo(500)
    torch.testing.assert_close(loo.pointwise.float(), exact(y, 30.0), atol=0.01, rtol=0)


def test_masked_rows_count_nowhere():
    seen = torch.arange(12) % 3 > 0
    result = dg.fit(mean_model, Y * seen, seen)
    assert (result.log_likelihood(5)["y"] != 0).equal(seen.expand(5, 12))
    loo = result.loo()
    assert loo.rows["y"].equal(seen.nonzero()[:, 0])
    torch.testing.assert_close(loo.pointwise.float(), exact(Y[seen]), atol=0.04, rtol=0)
    shown = torch.tensor(result.to_datatree(5)["observed_data"]["y"].values)
    torch.testing.assert_close(shown, torch.where(seen, Y, torch.nan), equal_nan=True)


def test_log_likelihoods_belong_to_the_trees_draws(result):
    tree = result.to_datatree(50, prior=True)
    mean = torch.tensor(tree["posterior"]["mean"].values)[..., None]
    found = tree["log_likelihood"]["y"]
    torch.testing.assert_close(torch.tensor(found.values), dist.Normal(mean, 1.0).log_prob(Y))
    assert found.dims == ("chain", "draw", "rows")
    prior = result.to_datatree(4000, prior=True)
    assert float(prior["prior"]["mean"].std()) == pytest.approx(2, rel=0.05)
    assert float(prior["prior_predictive"]["y"].std()) == pytest.approx(5**0.5, rel=0.05)


def test_an_outlier_is_refitted_or_named():
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)

    x = torch.tensor([0.5, -1.0, 1.0, 20.0, 0.5])
    result = dg.fit(model, x, x)
    with pytest.warns(dg.FitWarning, match=r"1 of 5 observations.*y\[3\].*kfold"):
        result.loo(max_refits=0)
    loo = result.loo()
    assert loo.refitted.nonzero().tolist() == [[3]] and loo.influential()[0][:2] == ("y", 3)
    assert loo.max_k == loo.pareto_k[3] > loo.k_threshold == loo.largest_k == 0.7
    others = dist.Normal(20 * 2.5 / 2.51, (1 + 400 / 2.51) ** 0.5).log_prob(x[3])
    close(loo.pointwise[3], others, 0.15)


def test_the_better_fit_comes_first_and_other_data_are_refused(result):
    wide = dg.fit(mean_model, Y.double(), kwargs={"noise": 3.0})
    table, gaps = dg.compare({"wide": wide, "right": result}), exact(Y) - exact(Y, 3.0)
    assert list(table.index) == ["right", "wide"]
    assert table["difference"].tolist() == pytest.approx([0, gaps.sum().item()], abs=0.15)
    error = (12 * gaps.var(correction=0)).sqrt().item()
    assert table["difference_se"].tolist() == pytest.approx([0, error], abs=0.05)
    with pytest.raises(ValueError, match="'right' and 'shifted' were given different data"):
        dg.compare({"right": result, "shifted": dg.fit(mean_model, Y + 0.01)})
    with pytest.raises(TypeError, match="dict of names"):
        dg.compare([result, wide])


def test_p_loo_counts_parameters_and_stacking_weighs_the_best_mixture():
    def fixed(y, centre):
        pyro.sample("unused", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(centre, 1.0), obs=y)

    y = torch.cat([torch.full([15], -5.0), torch.full([5], 5.0)])
    table = dg.compare({str(c): exact_fit(fixed, y, c) for c in (-5.0, 5.0, 30.0)})
    assert table["weight"].tolist() == pytest.approx([0.75, 0.25, 0], abs=1e-4)
    assert table["p_loo"].tolist() == pytest.approx([0, 0, 0], abs=1e-3)
    y = dist.Normal(0.0, 1.0).icdf(torch.linspace(0.005, 0.995, 100))
    assert exact_fit(mean_model, y).loo().p_loo == pytest.approx(1, abs=0.1)


def test_fits_that_score_different_observations_are_refused(result):
    def as_one_vector(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
        pyro.sample("y", dist.MultivariateNormal(mean.expand(12), torch.eye(12)), obs=y)

    def with_factor(y, extra, summed):
        mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)
        terms = dist.Normal(mean, 1.0).log_prob(extra)
        pyro.factor("extra", terms.sum() if summed else terms)

    def as_a_factor(y):
        pyro.factor("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 2.0)), 1.0).log_prob(y))

    whole, summed = exact_fit(as_one_vector, Y), exact_fit(with_factor, Y, Y[:3], True)
    for other, message in [
        (whole, "12 and 1 observations"),
        (exact_fit(with_factor, Y, Y[:3], False), "12 and 15 observations"),
        (summed, "'extra' depends on data"),
        (exact_fit(as_a_factor, Y + 1), "different data"),
    ]:
        with pytest.raises(ValueError, match=message):
            dg.compare({"rows": result, "other": other})
    with pytest.warns(dg.FitWarning) as caught:
        whole.loo(), summed.loo()
    assert re.search(
        "'y' is one event.*leaves out 'extra'", " ".join(str(w.message) for w in caught)
    )
    assert len(dg.compare({"rows": result, "other": summed}, sites=["y"])) == 2
    assert (
        dg.compare({"rows": result.loo(), "other": exact_fit(as_a_factor, Y)})["difference"].max()
        < 0.1
    )


def test_imputed_values_are_neither_shown_nor_scored_but_residuals_are_scored():
    def imputing(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
        gaps = pyro.sample("gaps", dist.Normal(0.0, 1.0).expand([2]).mask(False).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y.masked_scatter(y.isnan(), gaps))

    def residuals(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(0.0, 1.0), obs=y - mean)

    y = torch.cat([torch.full([2], torch.nan), Y])
    result = exact_fit(imputing, y)
    shown = torch.tensor(result.to_datatree(5)["observed_data"]["y"].values)
    torch.testing.assert_close(shown, y, equal_nan=True)
    close(result.loo().pointwise, exact(Y), 0.04)
    close(exact_fit(residuals, Y).loo().pointwise, exact(Y), 0.04)


@pytest.mark.parametrize("efficiency", [1.0, 0.2])
def test_smoothing_is_that_of_arviz(efficiency):
    log_weights = torch.randn(70, 2000, dtype=torch.float64) * torch.linspace(0.1, 4, 70)[:, None]
    expected, shapes = array_stats.psislw(-log_weights.numpy(), r_eff=efficiency)
    smoothed, k = psis.smooth_each(log_weights, efficiency)
    close(k, shapes, 1e-9)
    close(smoothed.log_softmax(1), expected, 1e-9)
