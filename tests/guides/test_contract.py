"""What every guide does on every device."""

import inspect
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import autoguide

import pyro_devguide as dg
from tests.support.guides import (
    MESSENGERS,
    close,
    families,
    particles,
    regression,
    regression_data,
    train,
)

LATENTS = ("w", "noise")


def test_conjugate_normal_with_the_prior_on_the_device(device):
    """The report that started the project, under Pyro's own SVI and ELBO."""

    def model(data, prior_loc, prior_scale):
        mu = pyro.sample("mu", dist.Normal(prior_loc, prior_scale))
        with pyro.plate("data", len(data)):
            pyro.sample("obs", dist.Normal(mu, 1.0), obs=data)

    data = torch.tensor([1.0, 2.0, 3.0, 4.0, 5.0], device=device)
    args = data, torch.tensor(0.0, device=device), torch.tensor(1.0, device=device)
    guide = dg.AutoDiagonalNormal(model)
    elbo = pyro.infer.Trace_ELBO(128, max_plate_nesting=1, vectorize_particles=True)
    train(model, guide, 120, *args, lr=0.2, elbo=elbo)

    assert {p.device for p in guide.parameters()} == {device}
    close(guide.loc, [15 / 6], atol=0.05)
    close(guide.scale, [6**-0.5], atol=0.04)


def assert_placed(guide, data, device, dtype):
    assert math.isfinite(train(regression, guide, 1, *data, lr=0.01))
    working = torch.float32 if dtype.itemsize == 2 else dtype
    assert {(p.device, p.dtype) for p in guide.parameters()} == {(device, working)}
    predictive = dg.Predictive(regression, guide=guide, num_samples=1)(*data)
    for values in (guide(*data), predictive):
        assert {(values[n].device, values[n].dtype) for n in LATENTS} == {(device, dtype)}


@families()
def test_float_priors_follow_the_data(family, device):
    data, guide = regression_data(device, torch.float64), family(regression)
    assert_placed(guide, data, device, torch.float64)
    assert guide.placements()["w"][:2] == (device, torch.float64)
    assert guide.placements()["w"].dtype_source == "arguments"
    assert torch.get_default_dtype() == torch.float32


@families()
def test_moving_a_trained_guide(family, device):
    guide = family(regression)
    train(regression, guide, 1, *regression_data(), lr=0.01)
    before = {key: value.clone() for key, value in guide.state_dict().items()}
    guide.to(device, torch.float64)
    for key, value in guide.state_dict().items():
        close(value, before[key])
    assert_placed(guide, regression_data(device, torch.float64), device, torch.float64)
    guide.to("cpu").bfloat16()
    assert_placed(guide, regression_data(dtype=torch.bfloat16), torch.device("cpu"), torch.bfloat16)


@families()
def test_device_and_dtype_options_win(family, device):
    def model():
        pyro.sample("w", dist.Normal(loc, 1.0).to_event(1))
        pyro.sample("b", dist.LogNormal(0.0, 1.0))

    loc = torch.zeros(2)
    guide = family(model, device=device, dtype=torch.float64)
    assert math.isfinite(train(model, guide, 1))
    assert {(v.device, v.dtype) for v in guide().values()} == {(device, torch.float64)}
    assert guide.placements()["w"] == (device, torch.float64, "requested", "requested")


@families()
def test_sites_keep_their_own_places(family, device):
    def model(y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        b = pyro.sample("b", dist.LogNormal(w.to("cpu", torch.float64), 1.0))
        pyro.sample("y", dist.Normal(b.to(y), 1.0), obs=y)

    y, guide = torch.tensor(1.0, device=device), family(model)
    assert math.isfinite(train(model, guide, 2, y, lr=0.01))
    values = guide(y)
    assert (values["w"].device, values["w"].dtype) == (device, torch.float32)
    assert (values["b"].device.type, values["b"].dtype) == ("cpu", torch.float64)
    assert guide.placements()["b"].dtype_source == "prior"
    assert all(p.dtype == torch.float32 for p in guide.parameters() if not p.is_cpu)


@families("normal", "multivariate", "normal_messenger")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_converges(family, dtype):
    def model(y):
        z = pyro.sample("z", dist.Normal(y.new_zeros(()), 10.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    y, guide = torch.tensor([3.0, 4.0, 4.0, 5.0], dtype=dtype), family(model)
    train(model, guide, 100, y, lr=0.4, elbo=particles(64))
    quantiles = guide.quantiles([0.1587, 0.5, 0.8413], y)["z"]
    assert quantiles.dtype == dtype
    close(quantiles, [3.49, 3.99, 4.49], atol=0.12)


@families("normal", "diagonal", "normal_messenger")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_draws_stay_inside_their_supports(family, dtype):
    def model(two):
        pyro.sample("p", dist.Beta(two, two))
        pyro.sample("s", dist.LogNormal(two, two))
        pyro.sample("q", dist.Dirichlet(two.expand(3)))

    two = torch.tensor(2.0, dtype=dtype)
    guide = family(model, init_scale=12.0).initialize(two)
    with pyro.plate("draws", 500):
        draws = guide(two)
    assert ((draws["p"] > 0) & (draws["p"] < 1)).all()
    assert ((draws["s"] > 0) & draws["s"].isfinite()).all()
    assert dist.constraints.simplex.check(draws["q"]).all()


@families()
def test_any_site_name(family):
    names = ["a", "a.b", "type", "model", "median", "a_unconstrained", "a_aux", "x..y", "[a]", "0"]

    def model():
        value = 0.0
        for name in names:
            value = pyro.sample(name, dist.Normal(value, 1.0))
        pyro.sample("training", dist.Normal(value, 1.0), obs=torch.tensor(1.0))

    guide = family(model)
    assert math.isfinite(train(model, guide, 1, lr=0.01))
    assert guide.placements().keys() == set(names) <= guide().keys()


@families()
def test_first_call_under_vectorised_particles(family):
    def model():
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 3):
            pyro.sample("z", dist.Normal(w, 1.0))
        for i in pyro.plate("turns", 2):
            pyro.sample(f"u_{i}", dist.Normal(w, 1.0))

    guide = family(model)
    train(model, guide, 1, lr=0.01, elbo=particles(4))
    assert (guide()["z"].shape, guide()["u_1"].shape) == ((3,), ())


@families(without=MESSENGERS)
def test_enumerated_sites_are_left_to_the_model(family):
    def model():
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        k = pyro.sample("k", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        b = pyro.sample("b", dist.Uniform(0.0, 1.0))
        pyro.sample("y", dist.Normal(w + b + k, 1.0), obs=torch.tensor(0.0))

    guide = family(model)
    assert math.isfinite(train(model, guide, 1, elbo=dg.TraceEnum_ELBO(max_plate_nesting=0)))
    assert guide().keys() == {"w", "b"}


@families()
def test_local_parameters_leave_the_store_empty(family):
    data = regression_data()
    with pyro.settings.context(module_local_params=True):
        guide = family(regression).initialize(*data)
        dg.Trace_ELBO().differentiable_loss(regression, guide, *data).backward()
    assert not pyro.get_param_store()
    assert all(p.grad is not None for p in guide.parameters())


@pytest.mark.parametrize("name", autoguide.__all__)
def test_every_name_of_pyros_keeps_its_signature(name):
    ours, theirs = getattr(dg, name), getattr(autoguide, name)
    if not isinstance(theirs, type):
        assert ours is theirs
        return
    assert issubclass(ours, theirs)
    new, old = (inspect.signature(cls.__init__).parameters for cls in (ours, theirs))
    assert [(p.name, p.kind) for p in new.values() if p.name in old] == [
        (p.name, p.kind) for p in old.values()
    ]
    assert {"device", "dtype"} <= new.keys()


@pytest.mark.parametrize(
    "name",
    [
        "AutoDelta",
        "AutoNormal",
        "AutoDiagonalNormal",
        "AutoMultivariateNormal",
        "AutoLowRankMultivariateNormal",
        "AutoLaplaceApproximation",
        "AutoIAFNormal",
        "AutoStructured",
        "AutoGaussian",
        "AutoNormalMessenger",
        "AutoHierarchicalNormalMessenger",
        "AutoRegressiveMessenger",
    ],
)
@pytest.mark.filterwarnings("ignore:.*fork_rng")  # Pyro's guides, where there are two devices.
def test_names_losses_and_gradients_equal_pyros(name):
    def model():
        a = pyro.sample("layer.a", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", 2):
            b = pyro.sample("b", dist.Normal(a, 1.0))
            p = pyro.sample("p", dist.Dirichlet(torch.ones(3)))
            pyro.sample("y", dist.Normal(b * p[..., 0], a), obs=torch.ones(2))

    def measure(guide):
        guide()
        pyro.set_rng_seed(1)
        loss = pyro.infer.Trace_ELBO().loss_and_grads(model, guide)
        grads = {key: p.grad for key, p in guide.state_dict(keep_vars=True).items()}
        return loss, grads, {name for name in pyro.get_param_store() if "prototype" not in name}

    theirs = getattr(autoguide, name)(model)
    train(model, theirs, 2, lr=0.01, elbo=pyro.infer.Trace_ELBO())
    expected = measure(theirs)
    pyro.clear_param_store()
    ours = getattr(dg, name)(model)
    ours.load_state_dict(theirs.state_dict())
    actual = measure(ours)

    assert actual[0] == pytest.approx(expected[0], rel=1e-4)
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-3, atol=1e-3)
    assert actual[2] == expected[2]


@pytest.mark.parametrize("scale", [0, -1.0, True, "1"])
def test_bad_init_scale(scale):
    with pytest.raises(ValueError, match="init_scale"):
        dg.AutoNormal(regression, init_scale=scale)


def test_integer_init_scale_and_values():
    def model():
        with pyro.plate("rows", 3):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    guide = dg.AutoNormal(model, init_scale=2, init_loc_fn=dg.init_to_value(values={"z": 1}))
    close(guide.quantiles([0.8413447])["z"], [[3.0, 3.0, 3.0]], atol=1e-4)


def test_initial_value_of_the_wrong_shape_names_its_site():
    guide = dg.AutoDelta(regression, dg.init_to_value(values={"w": torch.zeros(5)}))
    with pytest.raises(ValueError, match=r"site 'w' has shape \(5,\)"):
        guide(*regression_data())


def test_non_finite_parameters_name_their_site():
    guide = dg.AutoDiagonalNormal(regression).initialize(*regression_data())
    guide.loc.data[2] = torch.nan
    with pytest.raises(ValueError, match="site 'noise' are"):
        guide(*regression_data())


def test_discrete_guide_learns_each_row(device):
    def model(y):
        with pyro.plate("rows", 4, subsample_size=2) as rows:
            k = pyro.sample("k", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(k, 1.0), obs=y[rows])

    y = torch.tensor([-1.0, 0.5, 1.0, 2.0], device=device)
    guide = dg.AutoDiscreteParallel(model)
    train(model, guide, 60, y, lr=0.3, elbo=dg.TraceEnum_ELBO(max_plate_nesting=1))
    close(guide.k_probs, (y - 0.5).sigmoid(), atol=0.05)


def test_function_as_a_part_runs_in_the_lists_place(device):
    def part(x, y):
        pyro.sample("noise", dist.Delta(pyro.param("point", lambda: torch.tensor(1.0))))

    guide = dg.AutoGuideList(regression)
    guide.append(dg.AutoNormal(poutine.block(regression, expose=["w"])))
    guide.append(part)
    train(regression, guide, 1, *regression_data(device, torch.float64))
    assert (pyro.param("point").device, pyro.param("point").dtype) == (device, torch.float64)


@families("list", "diagonal", "regressive_messenger")
def test_priors_without_a_half_precision_sampler(family):
    def model(two):
        w = pyro.sample("w", dist.Gamma(two, two))
        pyro.sample("p", dist.Beta(w, two))

    two, guide = torch.tensor(2.0, dtype=torch.bfloat16), family(model)
    assert math.isfinite(train(model, guide, 1, two))
    assert dg.Predictive(model, guide=guide, num_samples=2)(two)["p"].dtype == torch.bfloat16
