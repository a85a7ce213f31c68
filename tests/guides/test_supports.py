"""Supports that move or that torch cannot map onto, and summaries over them."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch.distributions import constraints

import pyro_devguide as dg
from pyro_devguide.model.supports import bijection
from tests.support.guides import (
    MESSENGERS,
    close,
    families,
    regression,
    regression_data,
    same_values,
    train,
)

LEVELS = [0.1, 0.5, 0.9]


def nested():
    a = pyro.sample("a", dist.LogNormal(0.0, 1.0))
    pyro.sample("b", dist.Uniform(0.0, a))


def shake(guide, *args):
    guide.initialize(*args)
    with torch.no_grad():
        for parameter in guide.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return guide


@families()
def test_support_follows_another_latent(family):
    guide = shake(family(nested))
    with pyro.plate("draws", 200):
        draws = guide()
    assert (draws["b"] < draws["a"]).all()
    assert guide.median()["b"] < guide.median()["a"]


@families("normal", "diagonal", "structured", "gaussian", "list")
def test_density_on_a_moving_support(family):
    """The importance weights of a model without data have mean one."""
    guide = family(nested).initialize()
    for name, parameter in guide.named_parameters():
        if "scale" in name and "tril" not in name:
            parameter.data.fill_(2.0)
    with pyro.plate("draws", 20000):
        q = poutine.trace(guide).get_trace()
        p = poutine.trace(poutine.replay(nested, q)).get_trace()

    def log_prob(trace):
        trace.compute_log_prob()
        return sum(site["log_prob"] for _, site in trace.iter_stochastic_nodes())

    close((log_prob(p) - log_prob(q)).exp().mean(), 1.0, atol=0.03)


def test_mode_on_a_moving_support():
    """The density is LogNormal(a) / a times N(5 | b, 0.01): b presses against a."""

    def model():
        a = pyro.sample("a", dist.LogNormal(0.0, 1.0))
        b = pyro.sample("b", dist.Uniform(0.0, a))
        pyro.sample("y", dist.Normal(b, 0.1), obs=torch.tensor(5.0))

    guide = dg.AutoDelta(model)
    train(model, guide, 150, lr=0.3)
    close(guide.median()["b"], 5.0, atol=0.1)


@families("delta", "normal", "multivariate")
@pytest.mark.parametrize("wrap", [float, torch.tensor, lambda upper: {"upper": upper}])
def test_support_follows_an_argument(family, wrap):
    def model(upper):
        upper = upper["upper"] if isinstance(upper, dict) else upper
        pyro.sample("u", dist.Uniform(upper - 1, upper))

    guide = family(model).initialize(wrap(1.0))
    assert 9 < guide(wrap(10.0))["u"] < 10
    assert 9 < guide.median(wrap(10.0))["u"] < 10
    assert 0 < guide.median()["u"] < 1


@families("delta", "normal", "diagonal", "structured")
def test_support_follows_the_batch(family):
    lower = 10 * torch.arange(6.0)

    def model():
        with pyro.plate("rows", 6, subsample_size=2) as rows:
            u = pyro.sample("u", dist.Uniform(lower[rows], lower[rows] + 1))
        return u - lower[rows]

    guide = family(model)
    for _ in range(3):
        offset = poutine.replay(model, poutine.trace(guide).get_trace())()
        assert ((offset > 0) & (offset < 1)).all()
    close(guide.median()["u"], lower + 0.5, atol=0.5)
    close(guide.quantiles([0.5])["u"][0], lower + 0.5, atol=0.5)


def test_constant_bounds_cost_no_model_run():
    runs = []

    def model(x, y):
        runs.append(None)
        regression(x, y)

    data = regression_data()
    guide = dg.AutoNormal(model).initialize(*data)
    runs.clear()
    guide(*data), guide(), guide.median(), guide.quantiles([0.5])
    assert not runs
    assert 0.5 < guide(None, None)["noise"] < 2


def test_part_must_come_after_the_site_that_bounds_it():
    guide = dg.AutoGuideList(nested)
    guide.append(dg.AutoNormal(poutine.block(nested, expose=["b"])))
    guide.append(dg.AutoNormal(poutine.block(nested, expose=["a"])))
    with pytest.raises(ValueError, match="site 'b' depends on 'a'"):
        guide()


@pytest.mark.parametrize("support", [constraints.positive_definite, constraints.lower_cholesky])
def test_matrix_bijections(support):
    transform, x = bijection(support), torch.randn(6, dtype=torch.float64)
    rows, columns = torch.tril_indices(3, 3)
    jacobian = torch.autograd.functional.jacobian(lambda x: transform(x)[rows, columns], x)
    assert support.check(transform(x))
    close(transform.inv(transform(x)), x)
    close(transform.log_abs_det_jacobian(x, transform(x)), jacobian.slogdet().logabsdet)


@pytest.mark.filterwarnings("ignore:Singular sample")
@families(without=["regressive_messenger", "list"])
def test_positive_definite_site(family):
    def model():
        with pyro.plate("rows", 3):
            pyro.sample("cov", dist.Wishart(torch.tensor(4.0), torch.eye(2)))

    guide = family(model)
    assert math.isfinite(train(model, guide, 2, lr=0.01))
    assert constraints.positive_definite.check(guide.median()["cov"]).all()


def awkward():
    a = pyro.sample("a", dist.LogNormal(0.0, 0.3))
    pyro.sample("b", dist.Uniform(0.0, a))
    pyro.sample("p", dist.Dirichlet(torch.ones(3)))


@families(without=["regressive_messenger"])
def test_quantiles_are_the_marginals_of_the_guides_draws(family):
    guide = shake(family(awkward))
    state = torch.get_rng_state()
    quantiles, median = guide.quantiles(LEVELS), guide.median()
    assert torch.equal(state, torch.get_rng_state())
    assert constraints.simplex.check(median["p"])
    with torch.no_grad(), pyro.plate("draws", 20000):
        draws = guide()
    for name in ("a", "b", "p"):
        for level, quantile in zip(LEVELS, quantiles[name], strict=True):
            assert ((draws[name] < quantile - 1e-6).float().mean(0) < level + 0.02).all()
            assert ((draws[name] < quantile + 1e-6).float().mean(0) > level - 0.02).all()
    same_values(guide.quantiles(LEVELS), quantiles)


@families("normal", *MESSENGERS)
def test_quantiles_of_a_model_that_does_not_broadcast(family):
    def model():
        a = pyro.sample("a", dist.LogNormal(0.0, 0.1).expand([2]).to_event(1))
        pyro.sample("b", dist.Uniform(0.0, a.sum()))

    assert (family(model).quantiles(LEVELS)["b"] < 2.6).all()


@families("normal", "diagonal", "normal_messenger")
def test_quantiles_rise_under_a_falling_transform(family):
    def model():
        pyro.sample("z", dist.ImproperUniform(constraints.less_than(0.0), (), ()))

    init = dg.init_to_value(values={"z": torch.tensor(-1.0)})
    quantiles = family(model, init_loc_fn=init, init_scale=1).quantiles([0.1587, 0.8413])["z"]
    close(quantiles, [-math.e, -1 / math.e], atol=0.06)


@families("iaf", "normal", "hierarchical_messenger")
def test_summaries_from_draws_stay_on_the_device(family, device):
    def model(one):
        a = pyro.sample("a", dist.LogNormal(0.0, one))
        pyro.sample("b", dist.Uniform(0.0, a))

    one = torch.ones((), device=device)
    guide = family(model)
    values = [*guide.quantiles(torch.tensor([0.5]), one).values(), *guide.median(one).values()]
    assert {value.device for value in values} == {device}


@pytest.mark.parametrize("levels", [[], [1.5], [float("nan")]])
def test_bad_levels(levels):
    with pytest.raises(ValueError, match="between 0 and 1"):
        dg.AutoNormal(nested).quantiles(levels)


def test_laplace_names_a_flat_site():
    def model():
        pyro.sample("pinned", dist.Normal(0.0, 1.0))
        pyro.sample("loose", dist.Normal(0.0, 1.0).mask(False))

    with pytest.raises(ValueError, match="along site 'loose', so"):
        dg.AutoLaplaceApproximation(model).laplace_approximation()


def test_laplace_sums_out_enumerated_sites():
    """The log density is -z^2 + log cosh(z), whose curvature at the mode is -1."""

    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        k = pyro.sample("k", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(z + 2 * k - 1, 1.0), obs=torch.tensor(0.0))

    guide = dg.AutoLaplaceApproximation(model, dg.init_to_feasible).laplace_approximation()
    close(guide.get_posterior().variance, [1.0], atol=1e-4)


def test_bounds_held_by_the_model_allow_any_call_that_pyro_allows():
    lower = torch.zeros(())

    def model(x):
        w = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        mean = x @ w
        return mean + pyro.sample("u", dist.Uniform(lower, 1.0))

    guide = dg.AutoNormal(model).initialize(torch.ones(3, 2))
    assert guide(None)["u"].shape == ()
    lower.fill_(0.9)
    with pyro.plate("draws", 7):
        assert (guide(torch.ones(3, 2))["u"] > 0.9).all()


@families(*MESSENGERS)
@pytest.mark.parametrize(
    "prior", [dist.HalfCauchy(1.0), dist.InverseGamma(1.0, 1.0)], ids=["infinite", "absent"]
)
def test_a_prior_with_no_finite_mean_is_fitted(family, prior):
    def model(y):
        scale = pyro.sample("scale", prior)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(0.0, scale), obs=y)

    y = 2 * torch.randn(400)
    guide = family(model)
    svi = dg.SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.997}), dg.Trace_ELBO())
    for _ in range(1500):
        svi.step(y)
    torch.testing.assert_close(guide.median(y)["scale"], y.std(), rtol=0.05, atol=0)


def test_quantiles_of_a_model_that_branches_on_a_draw_cover_both_ways():
    def model():
        sign = pyro.sample("sign", dist.Normal(0.0, 1.0))
        pyro.sample("level", dist.Normal(5.0 if sign > 0 else -5.0, 1.0))

    guide = dg.AutoHierarchicalNormalMessenger(model)
    low, high = guide.quantiles([0.25, 0.75])["level"]
    assert float(high - low) == pytest.approx(10, abs=0.1)


# One planar flow cannot be so narrow, and a guide that reuses this prior has only score gradients.
@families(without=["flow", "regressive_messenger"])
@pytest.mark.parametrize("component", [dist.Normal, dist.LogNormal])
def test_a_mixture_prior_is_fitted(family, component):
    def model(y):
        parts = component(torch.zeros(2), torch.tensor([1.0, 3.0]))
        prior = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), parts)
        level = pyro.sample("level", prior.expand([2]).to_event(1))
        pyro.sample("y", dist.Normal(level, 0.05).to_event(1), obs=y)

    y = torch.tensor([0.7, 1.5])
    guide = family(model)
    svi = dg.SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.995}), dg.Trace_ELBO())
    for _ in range(800):
        svi.step(y)
    torch.testing.assert_close(guide.median(y)["level"], y, rtol=0, atol=0.05)


def test_starting_values_are_not_read_on_a_device_that_has_none():
    zero = torch.zeros((), device="meta")
    guide = dg.AutoNormal(lambda: pyro.sample("z", dist.Normal(zero, zero + 1)))
    with pyro.validation_enabled(False):
        assert guide()["z"].is_meta
