"""A result stays as it was returned, and ``fit`` is not misled by the model's Python."""

import copy
import datetime
import itertools
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam, NeuTraReparam
from pyro.nn import PyroModule, PyroParam
from torch.utils import data

import pyro_devguide as dg
from pyro_devguide.data.minibatch import source
from pyro_devguide.fitting import export
from pyro_devguide.model.survey import Survey
from pyro_devguide.rng import Streams
from tests.support.paths import Y, normal_mean

pytestmark = [
    pytest.mark.usefixtures("no_compiler"),
    pytest.mark.filterwarnings("ignore::pyro_devguide.FitWarning"),
]


def observe(mean, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean + pyro.sample("z", dist.Normal(0.0, 0.01)), 0.1), obs=y)


class Shift(PyroModule):
    def __init__(self):
        super().__init__()
        self.size = PyroParam(torch.tensor(1.0), dist.constraints.positive)

    def forward(self, y):
        observe(self.size, y)


def with_module(net):
    return lambda y: observe(pyro.module("net", net)(y.new_zeros(1)), y)


def with_param(y):
    observe(pyro.param("shift", torch.tensor(0.0)), y)


@pytest.mark.parametrize(
    "make_models",
    [
        lambda: [with_param] * 2,
        lambda: [with_module(torch.nn.Linear(1, 1))] * 2,
        lambda: [with_module(torch.nn.Linear(1, 1)) for _ in "ab"],
        lambda: [Shift(), Shift()],
    ],
    ids=["a parameter", "one network", "two networks", "two modules"],
)
def test_each_fit_keeps_its_own_parameters(make_models):
    pairs = zip(make_models(), (2.0, 5.0), strict=True)
    results = [dg.fit(model, torch.full((3,), level), steps=0) for model, level in pairs]
    for _ in range(2):
        means = [result.predictive(200)["y"].mean().item() for result in results]
        assert means == pytest.approx([2, 5], abs=0.05)
        pyro.clear_param_store()


def test_a_guide_that_is_fitted_again_leaves_the_first_result_alone():
    guide = dg.AutoNormal(normal_mean)
    first, _ = (dg.fit(normal_mean, y, guide=guide, steps=0) for y in (Y, -Y))
    assert first.draws(2000)["z"].mean().item() == pytest.approx(7 / 4, abs=0.05)
    assert guide.median()["z"].item() == pytest.approx(-7 / 4, abs=0.05)


@pytest.mark.parametrize(
    ("model", "options"), [(with_param, {"steps": 0}), (normal_mean, {"refine": True})]
)
def test_a_copy_draws_what_the_original_does(model, options):
    result = dg.fit(model, Y, **options)
    expected = result.predictive(5, seed=1)
    for twin in (copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        torch.testing.assert_close(twin.predictive(5, seed=1), expected)


def test_draws_follow_the_models_python_values():
    price = {"now": 1.0}

    def model(y):
        normal_mean(y)
        pyro.deterministic("price", torch.tensor(price["now"]))

    result = dg.fit(model, Y, steps=0)
    result.draws(2)
    price["now"] = 10.0
    assert result.draws(2)["price"].tolist() == [10, 10]


def test_a_site_for_each_row_costs_the_summary_of_the_others_no_draws(monkeypatch):
    def model(y):
        pyro.deterministic("first", torch.zeros(30))
        normal_mean(y)

    monkeypatch.setattr(export, "_VALUES", 4000 * 10)
    result = dg.fit(model, Y, steps=0)
    table = result.summary()
    assert list(table.index) == [*(f"first[{i}]" for i in range(30)), "z"]
    assert table.loc["z"].tolist() == result.summary(4000, sites=["z"]).loc["z"].tolist()


def test_a_saved_fit_is_not_opened_with_its_sites_swapped(tmp_path):
    def with_sites(*names):
        return lambda: [pyro.sample(name, dist.Normal(len(name), 1.0)) for name in names]

    dg.fit(with_sites("a", "bcd"), steps=0).save(tmp_path / "fit.pt")
    with pytest.raises(ValueError, match="site 'a' where the model now has 'bcd'"):
        dg.load_fit(tmp_path / "fit.pt", with_sites("bcd", "a"))


def cursor():
    state = {"at": 0}

    def take():
        state["at"] += 1
        return state["at"]

    return take


@pytest.mark.parametrize(
    "take", [np.random.default_rng(0).random, itertools.count().__next__, cursor()]
)
def test_a_model_that_moves_through_its_data_is_not_recorded(take):
    assert Survey.of(lambda: normal_mean(Y + take()), (), {}).has_moving_state


def test_a_model_that_only_logs_is_recorded():
    log = []
    assert not Survey.of(lambda: log.append(normal_mean(Y)), (), {}).has_moving_state


def regression(predictor, extra=lambda slope, y: None):
    def model(y):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        extra(slope, y)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(slope * predictor(y), 1.0), obs=y)

    return model


@pytest.mark.parametrize(
    ("model", "doubt"),
    [
        (regression(torch.sin), None),
        (regression(lambda y: torch.nn.functional.dropout(y)), None),
        (regression(lambda y: y.roll(1)), "site 'y' depends on other rows"),
        (regression(lambda y: y.mean()), "site 'y' depends on other rows"),
        (regression(lambda y: torch.arange(len(y))), "or on its place"),
        (regression(torch.sin, lambda b, y: pyro.factor("f", b * y.sum())), "'f'.*outside plate"),
    ],
)
def test_batches_of_rows_that_are_not_independent_are_flagged(model, doubt):
    problems = dg.fit(model, torch.randn(40), batch_size=10, steps=0).problems
    about_batches = pd.Series([each for each in problems if "batch_size" in each], dtype=str)
    assert about_batches.str.contains(doubt or "").tolist() == [True] * bool(doubt)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"batch_size": 4, "shuffle": True, "drop_last": True}, 30),
        ({"batch_size": 4, "sampler": data.SubsetRandomSampler(range(10)), "drop_last": True}, 10),
        ({"batch_size": 4, "sampler": data.RandomSampler(range(30), True, 8)}, 30),
        ({"batch_size": 4, "sampler": data.WeightedRandomSampler([1, 0] * 15, 8)}, 15),
        ({"batch_sampler": [[0, 1, 2], [3, 4, 5]]}, 6),
    ],
)
def test_a_loader_stands_for_the_rows_that_it_can_give(options, rows):
    loader = data.DataLoader(data.TensorDataset(torch.randn(30)), **options)
    found = source(normal_mean, ((loader,), {}), None, None, None, Streams(0))
    assert found.survey.plates()["rows"].full_size == rows


def levels(y, reparameterise=False):
    with pyro.plate("groups", len(y)):
        with poutine.reparam(config={"level": LocScaleReparam(0.0)} if reparameterise else {}):
            level = pyro.sample("level", dist.Normal(0.0, 2.0))
        pyro.sample("y", dist.Normal(level, 1.0), obs=y)


@pytest.mark.parametrize("guide", [None, dg.AutoNormal])
def test_a_site_reparameterised_inside_its_plate_has_a_value_for_each_group(guide):
    tree = dg.fit(levels, Y, True, guide=guide, steps=0).to_datatree(4000)
    assert list(tree["observed_data"].data_vars) == ["y"]
    means = tree["posterior"]["level"].mean(["chain", "draw"])
    assert means.dims == ("groups",) and list(means) == pytest.approx((0.8 * Y).tolist(), abs=0.06)


def test_neutra_maps_a_batch_of_draws_back():
    neutra = NeuTraReparam(dg.fit(levels, Y, steps=0).guide.requires_grad_(False))
    neutra.reparam(levels)(Y)
    draws = neutra.transform_sample(torch.zeros(2, 5, 3))["level"]
    torch.testing.assert_close(draws, (0.8 * Y).expand(2, 5, 3), atol=0.01, rtol=0)


def test_the_advice_for_a_partly_observed_discrete_site_works():
    def model(y, seen):
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(share), obs=y, obs_mask=seen)

    args = torch.tensor([1.0, 1.0, 1.0, 0.0, 0.0, 0.0]), torch.arange(6) < 4
    with pytest.raises(ValueError, match="wrap the model in config_enumerate"):
        dg.fit(model, *args)
    draws = dg.fit(pyro.infer.config_enumerate(model), *args, refine=False).draws(4000)
    assert draws["share"].mean().item() == pytest.approx(4 / 6, abs=0.02)


@pytest.mark.parametrize(
    ("labels", "last"),
    [
        ([datetime.date(2024, 2, day) for day in (1, 2, 3)], "2024-02-03"),
        (pd.date_range("2024-02-01", periods=3, tz="UTC"), "2024-02-03"),
        (pd.period_range("2024-01", periods=3, freq="M"), "2024-03-01"),
        (pd.MultiIndex.from_tuples([("n", 1), ("n", 2), ("s", 1)], names=["side", None]), "s, 1"),
        ([1, "a", None], "None"),
    ],
)
def test_labels_reach_the_table_and_a_file(labels, last, tmp_path):
    result, coords = dg.fit(levels, Y, steps=0), {"groups": labels}
    assert result.summary(10, coords=coords).index[-1] == f"level[{last}]"
    result.to_datatree(5, coords=coords).to_netcdf(tmp_path / "tree.nc", engine="h5netcdf")
