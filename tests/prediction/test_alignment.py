"""Predictions keep the posterior of what still means the same, and nothing else."""

import datetime
from contextlib import nullcontext
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyro_devguide as dg
from tests.support.posteriors import close
from tests.support.posteriors import exact_fit as fit

pytestmark = pytest.mark.usefixtures("no_compiler")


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


def test_groups_that_rows_reach_by_an_index_keep_their_levels_in_silence():
    group = torch.arange(3).repeat(5)
    result = fit(rows_and_groups, group, torch.zeros(3), torch.randn(15, 2), 4.0 * group - 4)
    new = {"size": torch.tensor([0.0, 0.0, 1.0, 2.0]), "x": torch.randn(4, 2)}
    draws = result.predictive(3000, torch.arange(4), kwargs=new, sites=["level", "y"])
    close(draws["y"].mean(0), [-4, 0, 4, 2], 0.3)
    close(draws["level"].std(0), [0.045, 0.045, 0.045, 5], 0.2)
    redrawn = result.predictive(3000, torch.arange(4), kwargs=new, redraw=["level"])
    close(redrawn["y"].mean(0), [0, 0, 1, 2], 0.3)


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


def in_two_plates(x, y=None):
    with pyro.plate("units", len(x)):
        effect = pyro.sample("effect", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x + effect, 0.1), obs=y)


@pytest.mark.parametrize("model", [in_a_plate, as_one_event, in_a_loop, in_two_plates])
def test_rows_keep_their_effects_only_if_the_new_arguments_start_with_the_fits(model):
    x = torch.arange(3.0)
    result = fit(model, x, x + 3)

    def check(new, effects, **options):
        draws = result.predictive(3000, torch.tensor(new), **options)["y"] - torch.tensor(new)
        close(draws.mean(0), effects, 0.15)
        close(draws.std(0), [0.14 if effect else 2 for effect in effects], 0.1)

    check([0.0, 1, 2, 9], [3, 3, 3, 0])
    check([0.0, 1, 9, 9], [0, 0, 0, 0])
    check([0.0], [0])
    with pytest.warns(dg.FitWarning, match="'effect.*keep=.*coords="):
        check([0.0, 7, 2], [0, 0, 0])
    check([0.0, 7, 2], [3, 3, 3], keep=["effect"])
    check([0.0, 7, 2], [0, 0, 0], redraw=["effect"])


@pytest.mark.parametrize("model", [in_a_plate, as_one_event, in_a_loop, in_two_plates])
def test_labels_say_which_rows_are_which(model, tmp_path):
    x, days = torch.zeros(3), pd.date_range("2024-01-01", periods=3)
    name = "y_dim_0" if model is as_one_event else "rows"
    fit(model, x, torch.tensor([-3.0, 1, 3]), coords={name: days}).save(tmp_path / "fit.pt")
    with pytest.warns(dg.FitWarning):
        result = dg.load_fit(tmp_path / "fit.pt", model, x, torch.tensor([-3.0, 1, 3]))
    later = [np.datetime64("2024-01-03"), datetime.date(2024, 1, 9), "2024-01-01"]
    draws = result.predictive(3000, x, coords={name: later})["y"]
    close(draws.mean(0), [3, 0, -3], 0.15)
    close(draws.std(0), [0.14, 2, 0.14], 0.1)


def test_labels_are_checked_and_shown():
    x = torch.zeros(2)
    result = fit(in_two_plates, x, x, coords={"units": ["a", "a"]})
    assert list(result.summary().index) == ["effect[a]", "effect[a]"]
    for coords, message in [
        ({"rows": "ab"}, "a list of labels"),
        ({"rows": [1, 2]}, "no labels for 'rows'"),
        ({"units": [1]}, "1 labels for 'units', of size 2"),
        ({"units": ["a", "b"]}, "'a' to several"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            result.predictive(2, x, coords=coords)
    with pytest.raises(ValueError, match="no such plate"):
        dg.fit(in_two_plates, x, x, coords={"unit": [1, 2]})
    for call in (partial(dg.fit, in_a_plate, x), partial(result.predictive, 2, x)):
        with pytest.raises(TypeError, match=r"kwargs={'y': \.\.\.}"):
            call(y=x)


def nested(x, y=None):
    with pyro.plate("subjects", len(x), dim=-2):
        level = pyro.sample("level", dist.Normal(0.0, 10.0))
        with pyro.plate("visits", x.shape[1]):
            pyro.sample("y", dist.Normal(level + x, 0.1), obs=y)


def visits_as_event(x, y=None):
    with pyro.plate("subjects", len(x)):
        level = pyro.sample("level", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Normal(level[:, None] + x, 0.1).to_event(1), obs=y)


def subjects_in_a_loop(x, y=None):
    for i in pyro.plate("subjects", len(x)):
        level = pyro.sample(f"level_{i}", dist.Normal(0.0, 10.0))
        with pyro.plate(f"visits_{i}", x.shape[1]):
            pyro.sample(f"y_{i}", dist.Normal(level + x[i], 0.1), obs=y if y is None else y[i])


@pytest.mark.parametrize("model", [nested, visits_as_event, subjects_in_a_loop])
def test_the_subjects_of_a_panel_keep_their_levels_at_new_visits(model):
    x, levels = torch.randn(3, 3), torch.tensor([-9.0, 2, 5])
    result = fit(model, x, x + levels[:, None])
    for visits in (1, 3):
        draws = torch.cat(list(result.predictive(500, torch.zeros(3, visits)).values()), -1)
        close(draws.view(500, 3, visits).mean((0, 2)), levels, 0.05)
    draws = result.predictive(500, torch.zeros(2, 3)).values()
    assert min(each.std(0).min() for each in draws) > 9


def test_numbers_that_name_units_are_matched_by_name():
    def model(ids, y=None):
        for key in ids:
            level = pyro.sample(f"level_{key}", dist.Normal(0.0, 10.0))
            pyro.sample(f"y_{key}", dist.Normal(level, 0.1), obs=y and y[key])

    result = fit(model, [17, 4, 230], {key: torch.tensor(key / 100) for key in (17, 4, 230)})
    draws = result.predictive(1000, [230, 5])
    close([draws["y_230"].mean(), draws["y_5"].std() / 10], [2.3, 1], 0.06)


def test_an_argument_that_is_changed_in_place_is_new():
    x = torch.arange(3.0)
    result = fit(in_a_plate, x, x + 3)
    with pytest.warns(dg.FitWarning, match="new units"):
        close(result.predictive(3000, x.add_(10))["y"].mean(0), [10, 11, 12], 0.15)


@pytest.mark.parametrize(
    ("feature", "warns", "warns_in_forecast"),
    [
        (lambda x: x - x.mean(), True, True),
        (lambda x: x / x.max(), True, True),
        (lambda x: torch.as_tensor(x.numpy() / x.numpy().std()), True, True),
        (lambda x: x.cumsum(0), True, False),
        (lambda x: (x - 2).square(), False, False),
    ],
)
def test_a_row_that_depends_on_the_others_is_reported(feature, warns, warns_in_forecast):
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * feature(x), 1.0), obs=y)

    x = torch.arange(1.0, 9.0)
    result = fit(model, x, x)
    for new, is_due in [(x, False), (x[2:], warns), (torch.arange(1.0, 12.0), warns_in_forecast)]:
        with (
            pytest.warns(dg.FitWarning, match="other new rows of 'x'") if is_due else nullcontext()
        ):
            result.predictive(2, new)


def test_a_series_whose_labels_do_not_start_with_the_fits_is_reported():
    def walk(days, y=None):
        with pyro.plate("days", days):
            level = pyro.sample("shock", dist.Normal(0.0, 1.0)).cumsum(-1)
            pyro.sample("y", dist.Normal(level, 0.01), obs=y)

    result = fit(walk, 4, torch.arange(4.0), coords={"days": range(4)})
    close(result.predictive(2000, 5, coords={"days": range(5)})["y"].mean(0), [0, 1, 2, 3, 3], 0.1)
    with pytest.warns(dg.FitWarning, match="starts afresh"):
        result.predictive(2, 2, coords={"days": [4, 5]})


def test_a_multinomial_replicate_has_its_rows_total_and_shares():
    shares = torch.tensor([0.1, 0.2, 0.0, 0.3, 0.4])

    def model(law, counts):
        pyro.sample("unused", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 2):
            pyro.sample("counts", law, obs=counts)

    counts = torch.tensor([[1.0, 1, 0, 3, 5], [10, 30, 0, 20, 40]])
    spread = dist.DirichletMultinomial(10 * shares + 1e-6, 100)
    for law, inflation in [(dist.Multinomial(100, shares), 1), (spread, 10)]:
        draws = fit(model, law, counts).predictive(4000)["counts"]
        assert draws.sum(-1).unique(dim=0).tolist() == [[10, 100]]
        close(draws[:, 1].mean(0) / 100, shares, 0.01)
        close(draws[:, 1].var(0) / 100 / inflation, shares * (1 - shares), 0.02)


def test_covariates_laid_out_by_feature_do_not_redraw_the_weights():
    def model(x, y=None):
        with pyro.plate("features", len(x)):
            weights = pyro.sample("weights", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", x.shape[1]):
            pyro.sample("y", dist.Normal(weights @ x, 0.01), obs=y)

    x = torch.randn(2, 10)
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
    draws = result.predictive(4000, 6)["y"]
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
