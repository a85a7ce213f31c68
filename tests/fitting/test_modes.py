"""``fit`` finds the mode that has the mass, covers several in proportion, or is not reliable."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from benchmarks import known_posteriors, reliable
from pyro_devguide.fitting.gaussian.screening import promising
from tests.support.posteriors import errors, grid_moments

FAMILIES = [*known_posteriors.TUNING, *known_posteriors.HELD_OUT]
QUICK = {"poisson_rate", "frequency", "ordered_mixture", "regression"}


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=[] if f.__name__ in QUICK else pytest.mark.slow) for f in FAMILIES],
)
def test_a_part_of_the_benchmark_of_reliable(family):
    # The largest scale, or the smallest. The outliers at the smallest have the next test.
    seed = 7 if FAMILIES.index(family) % 2 or family is known_posteriors.outliers else 0
    outcome = reliable.outcome_of(known_posteriors.case_of(family, seed, torch.float32), seed)
    assert outcome.is_right and not outcome.problems


def test_a_mode_that_is_too_rare_to_be_drawn_but_holds_much_of_the_variance_is_named():
    """By quadrature, it has two ten-thousandths of the mass and lies 55 sds away."""
    case = known_posteriors.case_of(known_posteriors.outliers, 0, torch.float32)
    outcome = reliable.outcome_of(case, 0)
    assert outcome.is_right and "'centre'" in outcome.problems[0]


def parabola(y):
    x = pyro.sample("x", dist.Normal(0.0, 3.0))
    pyro.sample("y", dist.Normal((x + 1) * (x - 3), 0.2), obs=y)


@pytest.mark.usefixtures("no_inductor")
def test_chains_cover_two_modes_in_proportion_and_keep_them_when_saved(device):
    x, y = torch.linspace(-3, 5, 8001).double(), torch.tensor(0.0).to(device)
    exact = grid_moments(-(((x + 1) * (x - 3) / 0.2) ** 2) / 2 - x**2 / 18, x)
    result = dg.fit(parabola, y)
    assert max(errors(result.draws(4000)["x"], *exact)) < 0.06
    assert dg.load_fit(result.state_dict(), parabola, y).reliable


@pytest.mark.usefixtures("no_compiler")
def test_a_guide_at_one_of_them_is_not_reliable():
    with pytest.warns(dg.FitWarning, match="several modes, which differ in 'x'"):
        dg.fit(parabola, torch.tensor(0.0), refine=False)


@pytest.mark.usefixtures("no_compiler")
def test_a_guide_of_ones_own_that_is_exact_at_a_poor_mode_is_not_reliable():
    def model():
        parts = dist.Normal(torch.tensor([0.0, 40.0]), 1.0)
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(torch.tensor([1.0, 99.0])), parts))

    def guide():
        pyro.sample("x", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 1.0))

    with pytest.warns(dg.FitWarning, match="several modes, which differ in 'x'"):
        assert dg.fit(model, guide=guide, elbo=dg.Trace_ELBO(sticking_the_landing=True)).converged


def test_a_wave_of_unknown_size_phase_and_level():
    def model(t, y):
        rate = pyro.sample("rate", dist.Uniform(0.0, 20.0))
        size, noise = (pyro.sample(name, dist.HalfNormal(3.0)) for name in ("size", "noise"))
        phase = pyro.sample("phase", dist.VonMises(0.0, 0.01))
        level = pyro.sample("level", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Normal(level + size * (rate * t + phase).sin(), noise), obs=y)

    t = 60 * torch.rand(80)
    with pytest.warns(dg.FitWarning, match="not converged"):
        result = dg.fit(model, t, 3 + (13.7 * t + 1).sin() + 0.5 * torch.randn(80), steps=0)
    assert result.draws()["rate"].median().item() == pytest.approx(13.7, abs=0.02)


@pytest.mark.usefixtures("no_compiler")
def test_more_modes_than_can_be_known_are_never_reliable():
    def model():
        pyro.factor("comb", 20 * pyro.sample("x", dist.Uniform(0.0, 300.0)).cos())

    with pytest.warns(dg.FitWarning, match="modes, which differ in 'x'"):
        dg.fit(model, refine=False)


def test_screening_picks_the_top_of_a_low_narrow_hill_too():
    points = torch.rand(4000, 1)
    heights = torch.maximum(-((points - 0.2) ** 2) / 0.02, -0.1 - (points - 0.8) ** 2 / 2e-4)
    chosen = promising(points, heights[:, 0], 4)[:, 0]
    assert chosen[0].item() == pytest.approx(0.2, abs=0.002) and (chosen - 0.8).abs().min() < 0.002
