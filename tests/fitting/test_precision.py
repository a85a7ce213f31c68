"""Where float32 would mislead, ``fit`` computes in float64; where that cannot help, it says so."""

import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_devguide as dg
from pyro_devguide.data import sources
from pyro_devguide.model.overflow import overflows
from pyro_devguide.placement.ambient import default_dtype
from pyro_devguide.placement.promotion import InFloat64
from tests.support.paths import Y, normal_mean
from tests.support.posteriors import errors, quiet_fit

pytestmark = pytest.mark.usefixtures("no_compiler", "no_inductor")

EVENTS, CHANCE = torch.tensor(20.0), scipy.stats.beta(21, 1e9 - 19)


def rare(events):
    pyro.sample(
        "events", dist.Binomial(1e9, pyro.sample("chance", dist.Beta(1.0, 1.0))), obs=events
    )


def in_rows(law, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", law, obs=y)


def test_a_rare_event_is_right_in_the_datas_dtype_and_stays_so_when_saved(device):
    fitted = dg.fit(rare, events := EVENTS.to(device))
    for result in (fitted, dg.load_fit(fitted.state_dict(), rare, events)):
        draws = result.draws(4000)["chance"]
        assert max(errors(draws, CHANCE.mean(), CHANCE.std())) < 0.1
        assert result.density_dtype is torch.float64 and "float64" in repr(result)
        found = draws, result.guide(events)["chance"], result.predictive(2)["events"]
        assert {(each.device, each.dtype) for each in found} == {(device, torch.float32)}


def test_a_guide_of_ones_own_is_trained_on_the_precise_density():
    def guide(events):
        logit = dist.Normal(pyro.param("loc", torch.tensor(-15.0)), 0.22)
        pyro.sample(
            "chance", dist.TransformedDistribution(logit, dist.transforms.SigmoidTransform())
        )

    draws = quiet_fit(rare, EVENTS, guide=guide).draws(4000)["chance"]
    assert draws.dtype is torch.float32 and max(errors(draws, CHANCE.mean(), CHANCE.std())) < 0.15


def test_large_counts_in_a_closure_have_the_exact_loo():
    y = torch.poisson(torch.full((30,), 3e6))
    result = dg.fit(lambda: in_rows(dist.Poisson(pyro.sample("rate", dist.Gamma(3.0, 1e-6))), y))
    counts = y.double().numpy()
    exact = scipy.stats.nbinom.logpmf(counts, 3 + counts.sum() - counts, 29.000001 / 30.000001)
    assert result.loo().elpd == pytest.approx(exact.sum(), abs=0.2)


def test_a_kernel_that_has_no_cholesky_factor_in_float32():
    def model(x):
        length = pyro.sample("length", dist.LogNormal(0.0, 0.5))
        kernel = (-(((x[:, None] - x) / length) ** 2) / 2).exp() + 1e-8 * torch.eye(len(x))
        pyro.sample("y", dist.MultivariateNormal(0 * x, kernel), obs=x.sin())

    x = torch.linspace(0, 3, 20)
    narrow, wide = (quiet_fit(model, each, steps=0) for each in (x, x.double()))
    torch.testing.assert_close(
        narrow.guide.median()["length"], wide.guide.median()["length"].float()
    )


def test_an_ordinary_model_stays_in_float32_whatever_the_default():
    with default_dtype(torch.float64):
        result = dg.fit(normal_mean, Y, refine=True)
    assert result.density_dtype is torch.float32 and "float64" not in repr(result)
    assert max(errors(result.draws(4000)["z"], 7 / 4, 0.5)) < 0.1


def test_without_float64_rounding_is_named_and_no_gradient_is_blamed(monkeypatch):
    monkeypatch.setattr(sources, "has_float64", lambda device: False)
    y = torch.poisson(torch.full((50,), 1e6))
    result = quiet_fit(
        lambda: in_rows(dist.Poisson(pyro.sample("level", dist.Normal(0.0, 20.0)).exp()), y),
        max_steps=100,
        refine=False,
    )
    assert "Rounding in float32 changes the density of 'y'" in result.problems[0]
    assert "is cut" not in " ".join(result.problems)


def test_a_posterior_narrower_than_its_dtype_is_named():
    def model(y):
        in_rows(dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1e7)), 1.0), y)

    with pytest.warns(dg.FitWarning, match="Rounding to float32 blurs the draws of 'mean'"):
        dg.fit(model, 1e6 + torch.randn(2000), refine=False)


def test_the_diagonal_of_a_correlation_matrix_is_no_narrow_posterior():
    def model():
        pyro.sample("omega", dist.LKJ(3, torch.tensor([2.0, 2.0])).to_event(1))

    result = quiet_fit(model, seed=0)
    omega = result.draws(4000)["omega"]
    assert result.reliable and (omega.diagonal(0, -2, -1) == 1).all()
    # A correlation is a Beta(5/2, 5/2) on (-1, 1).
    assert float(omega[:, :, 2, 1].std()) == pytest.approx(6**-0.5, rel=0.05)


@pytest.mark.parametrize(("concentration", "is_cut_off"), [(0.01, True), (0.3, False)])
def test_a_probability_with_mass_beyond_float64_is_named(concentration, is_cut_off):
    result = quiet_fit(lambda: pyro.sample("p", dist.Beta(concentration, concentration)), seed=0)
    assert any("cuts off the posterior of 'p'" in each for each in result.problems) == is_cut_off


def test_peaks_of_rounding_noise_are_no_modes():
    def model(y):
        size = pyro.sample("log_size", dist.Normal(10.0, 10.0)).exp()
        in_rows(dist.GammaPoisson(size, size / 20), y)

    y = torch.distributions.NegativeBinomial(3.0, 20 / 23).sample((100,))
    result = dg.fit(model, y.double(), refine=False)
    assert result.guide.median()["log_size"].exp().item() == pytest.approx(3, abs=1)


def test_a_density_that_overflows_diverges():
    def model(x):
        chance = (pyro.sample("slope", dist.Normal(0.0, 10.0)) * x).sigmoid()
        pyro.factor("y", ((x > 0) * chance.log() + (x < 0) * (1 - chance).log()).sum())

    with pytest.warns(dg.FitWarning, match="diverged, at unusual values of 'slope'.*overflows"):
        result = dg.fit(model, torch.tensor([-10.0, 10.0], dtype=torch.float64))
    assert result.divergences > 0 and result.dropped_divergences > 0
    assert (
        result.to_datatree(predictive=False)["sample_stats"]["diverging"].sum()
        == result.divergences
    )


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda x: dist.Bernoulli(x.exp() / (1 + x.exp())), True),
        (lambda x: (-x).exp() / (-2 * x).exp(), True),
        (lambda x: dist.Normal(0.0, (1 - x).sqrt()), False),
        (lambda x: dist.Uniform(0.0, 1.0).log_prob(x), False),
    ],
)
def test_overflow_is_told_from_a_broken_constraint(compute, expected):
    assert overflows(lambda: compute(torch.tensor(200.0))) == expected


def written_through_a_view(x, outside):
    outside[1:].copy_(x[1:])
    return outside + 0


OPERATIONS = [
    lambda x, c: x * c + 0.1,
    lambda x, c: (x.float() + c[0]).sin(),
    lambda x, c: c.outer(c) @ x,
    lambda x, c: x + torch.ones(3, dtype=torch.float32) / 3,
    lambda x, c: x + torch.finfo(c.dtype).eps * 1e7,
    lambda x, c: x + (torch.arange(3) + 1000).lgamma() / 1000,
    lambda x, c: x.clone().index_put_((torch.tensor([1]),), c[:1]),
    lambda x, c: torch.cat([x[:1], c.view(3, 1)[1:, 0].cos()]).type_as(c),
]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(OPERATIONS), min_size=1, max_size=4))
def test_a_promoted_program_is_the_same_program_on_float64_data(operations):
    def program(x, c):
        for operation in operations:
            x = operation(x, c)
        return x

    x, c = torch.rand(2, 3)
    with pytest.MonkeyPatch.context() as patch, default_dtype(torch.float64):
        patch.setattr(torch.Tensor, "float", torch.Tensor.double)
        patch.setattr(torch, "float32", torch.float64)
        expected = program(x.double(), c.double())
    torch.testing.assert_close(InFloat64()(program)(x, c), expected, rtol=1e-13, atol=1e-13)


def test_a_promoted_program_still_writes_to_its_own_buffers():
    x, outside = torch.rand(3), torch.zeros(3)
    assert InFloat64()(written_through_a_view)(x, outside)[1:].tolist() == x[1:].tolist()
    assert outside[1:].equal(x[1:]) and torch.get_default_dtype() is torch.float32
