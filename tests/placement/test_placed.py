"""Choosing the place of priors that hold only Python numbers."""

import dataclasses
import functools
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import autoguide
from pyro.nn import PyroModule, PyroSample

import pyro_devguide as dg
from pyro_devguide.placement import placed_pair
from tests.support.guides import guide_list, regression, regression_data, train

F32, F64 = torch.float32, torch.float64


def place(tensor):
    return tensor.device, tensor.dtype


def draw(*args, **kwargs):
    return pyro.sample("z", dist.Normal(0.0, 1.0))


@dataclasses.dataclass(slots=True)
class Batch:
    x: torch.Tensor


def test_data_is_found_wherever_it_is_kept(device):
    x = torch.ones(2, device=device, dtype=F64)
    module = torch.nn.Linear(1, 1).to(device, F64)
    for value in (
        dg.placed(draw)(x),
        dg.placed(draw)(data={"train": [(x, torch.arange(2))]}),
        dg.placed(draw)(Batch(x)),
        dg.placed(draw)(module),
        dg.placed(functools.partial(draw, x, x))(),
        dg.placed(lambda: draw(x))(),
        dg.placed(poutine.condition(draw, {"y": x}))(),
    ):
        assert place(value) == (device, F64)


def test_observed_sites_decide_when_nothing_else_does(device):
    def model(name):
        z = draw()
        pyro.sample("y", dist.Normal(z, 1.0), obs=torch.ones((), device=name, dtype=F64))
        return z

    assert place(dg.placed(model)(str(device))) == (device, F64)
    placement = dg.AutoNormal(model).initialize(str(device)).placements()["z"]
    assert placement.dtype_source == "observed sites"


def test_integer_data_gives_a_device_but_no_dtype(device):
    assert place(dg.placed(draw)(torch.arange(3, device=device))) == (device, F32)


def test_options_win(device):
    assert place(dg.placed(draw, device=device, dtype=F64)(torch.ones(1))) == (device, F64)
    with pytest.raises(ValueError, match="floating-point"):
        dg.placed(draw, dtype=torch.long)


def test_prebuilt_priors_move_and_are_put_back(device):
    class Model(PyroModule):
        def __init__(self):
            super().__init__()
            self.w = PyroSample(prior)

        def forward(self, x, y):
            pyro.sample("y", dist.Normal(x @ self.w, 1.0).to_event(1), obs=y)

    prior, data = dist.Normal(0.0, 1.0).expand([2]).to_event(1), regression_data(device, F64)
    for family in (dg.AutoNormal, dg.AutoNormalMessenger, autoguide.AutoNormalMessenger):
        pyro.clear_param_store()
        model = Model()
        guide = family(model)
        train(model, guide, 2, *data)
        assert {place(p) for p in guide.parameters()} == {(device, F64)}
    assert place(prior.mean) == (torch.device("cpu"), F32)


def test_pyros_elbo_with_a_placed_model(device):
    model, data = dg.placed(regression), regression_data(device, F64)
    guide = dg.AutoNormal(model)
    assert place(pyro.infer.Trace_ELBO().differentiable_loss(model, guide, *data)) == (device, F64)


def test_foreign_guides_are_placed_with_their_model(device):
    def by_hand(x, y):
        pyro.sample("w", dist.Normal(pyro.param("loc", torch.zeros(2)), 1.0).to_event(1))
        pyro.sample("noise", dist.Uniform(0.5, 2.0))

    data = regression_data(device, F64)
    for guide in (by_hand, autoguide.AutoIAFNormal(regression)):
        loss = pyro.infer.Trace_ELBO().differentiable_loss(*placed_pair(regression, guide), *data)
        assert place(loss) == (device, F64)


def test_predictive_without_a_guide(device):
    x, _ = regression_data(device, F64)
    assert place(dg.Predictive(regression, num_samples=2)(x, None)["y"]) == (device, F64)
    samples = {"w": x[:2], "noise": x[:2, 0]}
    assert place(dg.Predictive(regression, samples)(x, None)["y"]) == (device, F64)


def test_parameters_outrank_the_data():
    layer = torch.nn.Linear(2, 3)

    def model(y):
        z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.sample("y", dist.Normal(pyro.module("layer", layer)(z), 1.0).to_event(1), obs=y)

    guide = dg.AutoNormal(model)
    train(model, guide, 1, torch.ones(3, dtype=F64))
    assert guide.placements()["z"][1:] == (F32, "model parameters", "model parameters")


def disagreeing(y, x):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    pyro.sample("y", dist.Normal(x @ w, 1.0).to_event(1), obs=y)


def failing_in_double(y):
    disagreeing(y, torch.ones(3, 2, dtype=F32))


def by_hand(*args):
    pyro.sample("w", dist.Normal(pyro.param("loc", torch.zeros(2)), 1.0).to_event(1))


@pytest.mark.parametrize("family", [dg.AutoNormal, lambda model: by_hand])
@pytest.mark.parametrize("more", [(torch.ones(3, 2),), ()], ids=["disagreeing", "failing"])
def test_conflicts_keep_pyros_choice_and_are_told_once(family, more):
    model = functools.partial(disagreeing if more else failing_in_double)
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(model, family(model), 3, torch.ones(3, dtype=F64), *more)
    assert len(caught) == 1
    assert "'w'" in str(caught[0].message) and "float64" in str(caught[0].message)
    assert {p.dtype for _, p in pyro.get_param_store().named_parameters()} == {F32}


def test_half_precision_is_never_the_default_dtype():
    def wide(y):
        return pyro.sample("z", dist.Normal(0.0, 1e5))

    assert dg.placed(wide)(torch.ones(2, dtype=torch.half)).dtype == F32


def test_model_that_needs_half_precision_draws_gets_them():
    x, y = regression_data(dtype=torch.bfloat16)
    guide = dg.AutoNormal(disagreeing)
    train(disagreeing, guide, 1, y, x)
    assert (guide(y, x)["w"].dtype, guide.locs.w.dtype) == (torch.bfloat16, F32)


def test_defaults_are_restored_after_an_error(device):
    def broken(x):
        raise KeyError("broken")

    with pytest.raises(KeyError):
        dg.placed(broken)(torch.ones(1, device=device, dtype=F64))
    assert place(torch.empty(0)) == (torch.device("cpu"), F32)


def test_errors_name_the_site_and_both_places(sim):
    def pinned(y):
        z = pyro.sample("z", dist.Normal(torch.zeros(3, device="cpu"), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(z, 1.0).to_event(1), obs=y)

    x, y = regression_data(sim)
    with pytest.raises(RuntimeError, match=r"'z'.*cpu float32.*sim:0 float32"):
        train(pinned, dg.AutoNormal(pinned), 1, y)
    guide = dg.AutoNormal(disagreeing).initialize(y.cpu(), x.cpu())
    with pytest.raises(RuntimeError, match=r"'w' is on cpu float32.*sim:0 float32"):
        train(disagreeing, guide, 1, y, x)


def test_default_place_runs_the_model_once():
    runs = []

    def model(y):
        runs.append(None)
        failing_in_double(y)

    train(model, by_hand, 1, torch.ones(3))
    assert len(runs) == 1


@pytest.mark.parametrize("family", [dg.AutoNormal, dg.AutoMultivariateNormal, guide_list])
def test_model_that_converts_by_itself_still_runs_under_pyros_elbo(family, device):
    def model(x, y):
        w = pyro.sample("w", dist.MultivariateNormal(torch.zeros(2), torch.eye(2)))
        w = (w @ torch.eye(2)).to(x)
        with pyro.plate("rows", 3, subsample_size=2) as rows:
            shift = pyro.sample("shift", dist.Normal(torch.zeros(3)[rows], 1.0)).to(x)
            pyro.sample("y", dist.Normal((x[rows] * w).sum(-1) + shift, 1.0), obs=y[rows])

    guide, data = family(model), regression_data(device, F64)
    for elbo in (pyro.infer.Trace_ELBO(), dg.Trace_ELBO()):
        before = [p.detach().clone() for p in guide.initialize(*data).parameters()]
        train(model, guide, 1, *data, elbo=elbo)
        assert not torch.equal(before[0], next(guide.parameters()))
    assert pyro.infer.Predictive(model, guide=guide, num_samples=1)(*data)["w"].dtype == F32
    assert place(guide(*data)["w"]) == (device, F64)


def test_function_around_a_guide_that_was_given_a_place(device):
    def model():
        pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))

    guide = dg.AutoNormal(model, device=device, dtype=F64)
    assert place(dg.Trace_ELBO().differentiable_loss(model, lambda: guide())) == (device, F64)


def test_hand_written_guide_that_cannot_follow_keeps_working():
    start = torch.zeros(2)

    def model(y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.sample("y", dist.Normal(torch.ones(3, 2) @ w, 1.0).to_event(1), obs=y)

    def guide(y):
        pyro.sample("w", dist.Normal(pyro.param("loc", start), 1.0).to_event(1))

    with pytest.warns(UserWarning, match="as in Pyro"):
        train(model, guide, 1, torch.ones(3, dtype=F64))
