"""Predictions keep the posterior of what still means the same, and nothing else."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyro_devguide as dg

pytestmark = pytest.mark.usefixtures("no_compiler")


def close(found, wanted, tolerance):
    assert torch.as_tensor(found).tolist() == pytest.approx(wanted, abs=tolerance)


def fit(model, *args, **options):
    """These posteriors are Gaussian, so the search for a start has already found them."""
    with pytest.warns(dg.FitWarning):
        return dg.fit(model, *args, steps=0, **options)


def test_a_covariate_and_a_conditioned_parameter_stay_unless_redrawn():
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
        noise = pyro.sample("noise", dist.HalfNormal(10.0))
        with pyro.plate("rows", len(x)):
            x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=x)
            pyro.sample("y", dist.Normal(slope * x, noise), obs=y)

    x = torch.linspace(-2, 2, 40)
    result = fit(poutine.condition(model, {"noise": torch.tensor(0.1)}), x, 2 * x)
    draws = result.predictive(2000, torch.tensor([-3.0, 3.0]))
    close(draws["y"].mean(0), [-6, 6], 0.02)
    close(draws["x"].std(0), [1, 1], 0.06)
    redrawn = result.predictive(2000, torch.tensor([3.0]), redraw=["x"])
    close((redrawn["y"] - 2 * redrawn["x"]).std(), 0.1, 0.01)
    close(result.predictive(2000, keep=["x", "noise"])["y"].mean(0), (2 * x).tolist(), 0.02)


def rows_and_groups(group, size, x, y=None):
    with pyro.plate("features", x.shape[1]):
        weights = pyro.sample("weights", dist.Normal(0.0, 0.001).expand([x.shape[1]]))
    with pyro.plate("groups", len(size)):
        level = pyro.sample("level", dist.Normal(size, 5.0))
    with pyro.plate("rows", len(group)):
        pyro.sample("y", dist.Normal(level[group] + x @ weights, 0.1), obs=y)


def test_groups_keep_their_levels_unless_they_are_new_or_described_anew():
    group = torch.arange(3).repeat(5)
    result = fit(rows_and_groups, group, torch.zeros(3), torch.randn(15, 2), 4.0 * group - 4)
    new = {"size": torch.tensor([0.0, 0.0, 1.0, 2.0]), "x": torch.randn(4, 2)}
    with pytest.warns(dg.FitWarning, match="'weights' keep their posterior by position") as caught:
        for _ in range(2):
            draws = result.predictive(3000, torch.arange(4), kwargs=new, sites=["level", "y"])
    assert len(caught) == 1
    close(draws["y"].mean(0), [-4, 0, 1, 2], 0.3)
    close(draws["level"].std(0), [0.045, 0.045, 5, 5], 0.2)
    kept = result.predictive(3000, torch.arange(4), kwargs=new, keep=["level"])
    close(kept["y"].mean(0), [-4, 0, 4, 2], 0.3)


def in_a_plate(x, y=None):
    with pyro.plate("rows", len(x)):
        effect = pyro.sample("effect", dist.Normal(0.0, 2.0))
        pyro.sample("y", dist.Normal(x + effect, 0.1), obs=y)


def as_one_event(x, y=None):
    effect = pyro.sample("effect", dist.Normal(0.0, 2.0).expand([len(x)]).to_event(1))
    pyro.sample("y", dist.Normal(x + effect, 0.1).to_event(1), obs=y)


def in_a_loop(x, y=None):
    effects = [pyro.sample(f"effect_{i}", dist.Normal(0.0, 2.0)) for i in range(len(x))]
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x + torch.stack(effects), 0.1), obs=y)


@pytest.mark.parametrize("model", [in_a_plate, as_one_event, in_a_loop])
def test_only_unchanged_rows_keep_their_effects(model):
    x = torch.arange(3.0)
    result = fit(model, x, x + 3)
    for new, effects in [([0.0, 7, 2], [3, 0, 3]), ([0.0, 1, 9, 9], [3, 3, 0, 0]), ([0.0], [3])]:
        draws = result.predictive(3000, torch.tensor(new))["y"] - torch.tensor(new)
        close(draws.mean(0), effects, 0.15)
        close(draws.std(0), [0.14 if effect else 2 for effect in effects], 0.1)


def test_covariates_laid_out_by_feature_do_not_redraw_the_weights():
    def model(x, y=None):
        with pyro.plate("features", len(x)):
            weights = pyro.sample("weights", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", x.shape[1]):
            pyro.sample("y", dist.Normal(weights @ x, 0.01), obs=y)

    x = torch.randn(2, 10)
    with pytest.warns(dg.FitWarning, match="by position"):
        draws = fit(model, x, x[0] - x[1]).predictive(100, torch.eye(2))
    close(draws["y"].mean(0), [1, -1], 0.02)


def walk_as_gaussian(days):
    steps = torch.arange(1.0, days + 1)
    return dist.MultivariateNormal(torch.zeros(days), torch.minimum(steps, steps[:, None]))


def test_a_forecast_goes_on_from_a_path_that_is_one_site():
    def model(days, y=None):
        path = pyro.sample("path", walk_as_gaussian(days))
        pyro.sample("y", dist.Normal(path, 0.01).to_event(1), obs=y)

    result = fit(model, 3, torch.tensor([1.0, 3.0, 5.0]))
    draws = result.predictive(4000, 6, keep=["path"])["y"]
    close(draws.mean(0), [1, 3, 5, 5, 5, 5], 0.1)
    close(draws.var(0), [0, 0, 0, 1, 2, 3], 0.2)


def test_entries_that_cannot_be_drawn_given_the_rest_are_said_to_be_lost():
    def model(kinds, y=None):
        pyro.sample(
            "y", dist.Categorical(pyro.sample("p", dist.Dirichlet(torch.ones(kinds)))), obs=y
        )

    result = fit(model, 2, torch.tensor(0))
    with pytest.warns(dg.FitWarning, match="'p'.*Dirichlet"):
        close(result.predictive(2000, 3, sites=["p"], keep=["p"])["p"].mean(0), [1 / 3] * 3, 0.02)


def test_an_enumerated_site_keeps_its_posterior():
    def model(day, y=None):
        size = pyro.sample("size", dist.Normal(5.0, 0.01))
        marked = {"enumerate": "parallel"}
        start = pyro.sample("start", dist.Categorical(torch.ones(6)), infer=marked)
        with pyro.plate("rows", len(day)):
            pyro.sample("y", dist.Normal(size * (day >= start), 0.1), obs=y)

    day = torch.arange(6.0)
    draws = fit(model, day, 5.0 * (day >= 2)).predictive(300, torch.tensor([1.0, 2.0]))
    close(draws["y"].mean(0), [0, 5], 0.03)


def line(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    with pyro.plate("rows", len(x), subsample_size=5) as rows:
        pyro.sample("y", dist.Normal(slope * x[rows], 0.1), obs=None if y is None else y[rows])


def test_a_subsampled_model_predicts_fewer_rows_than_a_batch_and_bad_calls_are_named():
    x = torch.linspace(-2, 2, 20)
    result = fit(line, x, 2 * x)
    close(result.predictive(500, torch.tensor([3.0]))["y"].mean(0), [6], 0.05)
    for args, options, message in [
        ((x,), {"keep": ["slop"]}, "no such site as 'slop'"),
        ((x,), {"keep": ["y"], "redraw": ["y"]}, "'y' is in both"),
        ((x,), {"keep": ["y"]}, "'y' cannot be kept"),
        ((x[:, None],), {}, r"Argument x has the shape \(20, 1\)"),
        ((x, x[:3]), {}, r"after site 'rows'.*'y': \(3,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            result.predictive(2, *args, **options)


def test_a_likelihood_that_cannot_be_sampled_is_named_and_costs_the_tree_one_group():
    def model(y):
        emissions = dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)) + torch.arange(2), 1.0)
        pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), torch.zeros(2, 2), emissions), obs=y)

    result = fit(model, torch.zeros(4), refine=False)
    with pytest.raises(ValueError, match="Site 'y' cannot be sampled: DiscreteHMM"):
        result.predictive(2)
    with pytest.warns(dg.FitWarning, match="no predictive draws"):
        assert set(result.to_datatree(5)) == {"posterior", "observed_data", "log_likelihood"}


def test_arguments_may_be_reversed_arrays_or_hold_themselves():
    def model(table):
        slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
        x = torch.tensor(table["x"].tolist())
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 0.01), obs=table.get("y"))

    result = dg.fit(model, {"x": np.ones(4), "y": torch.full((4,), 2.0)})
    table = {"x": np.arange(3.0)[::-1]}
    table["parent"] = table
    drawn = result.predictive(np.int64(100), table)["y"]
    assert drawn.mean(0).tolist() == pytest.approx([4, 2, 0], abs=0.01)
