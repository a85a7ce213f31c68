"""The numerical parts of ``fit``, each against something independent."""

import pytest
import torch

from pyro_devguide.fitting.gaussian.curvature import root_at, scales_at
from pyro_devguide.fitting.gaussian.families import FullRank, Gaussian, LowRank
from pyro_devguide.fitting.gaussian.lbfgs import minimise
from pyro_devguide.fitting.loop.schedule import RoundReport, Schedule


def with_gradient(function):
    def objective(points):
        points = points.detach().requires_grad_()
        values = function(points)
        return values.detach(), torch.autograd.grad(values.sum(), points)[0]

    return objective


@pytest.fixture(params=[Gaussian, FullRank, lambda loc: LowRank(loc, 2)])
def gaussian(request):
    gaussian = request.param(torch.randn(4, dtype=torch.float64))
    for _ in range(2):
        gaussian.absorb()
        with torch.no_grad():
            gaussian.shift.normal_()
            gaussian.stretch.normal_(0.0, 0.5)
    return gaussian


def test_draws_have_the_stated_density_and_its_path_gradient(gaussian):
    # Noise with exactly the right first two moments makes the gradient exact.
    basis = torch.linalg.qr(gaussian.noise(gaussian.noise_size)).Q
    points, log_q = gaussian.draw(torch.cat([basis, -basis]) * len(basis) ** 0.5)
    offsets = (gaussian.shift, gaussian.stretch)
    gradients = torch.autograd.grad(log_q.sum(), offsets, retain_graph=True)
    with torch.no_grad():
        frozen = gaussian.distribution()
    expected = frozen.log_prob(points)
    torch.testing.assert_close(log_q, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), offsets))
    torch.testing.assert_close(gaussian.sds(), frozen.stddev)


def test_absorbing_changes_no_draw(gaussian):
    noise = gaussian.noise(5)
    before = gaussian.draw(noise)
    gaussian.absorb()
    torch.testing.assert_close(gaussian.draw(noise), before)
    assert not gaussian.stretch.any()


def test_lbfgs_rows_are_independent_and_survive_nan():
    def rosenbrock(points):
        x, y = points.T
        return 1e3 * ((1 - x) ** 2 + 100 * (y - x**2) ** 2) + 0 * (2 - x).sqrt()

    starts = torch.tensor([[-1.2, 1.0], [1.9, -30.0], [3.0, 0.0]], dtype=torch.float64)
    descent = minimise(with_gradient(rosenbrock), starts, 300)
    assert (descent.points[:2] - 1).abs().max() < 0.01
    assert descent.values[2] == torch.inf and torch.equal(descent.points[2], starts[2])


def test_curvature_of_a_badly_scaled_gaussian():
    root = torch.tensor([[1e4, 0, 0], [-2.0, 1e-2, 0], [1e-4, 1e-4, 1e-4]], dtype=torch.float64)
    objective = with_gradient(lambda points: (points @ root.inverse().T).square().sum(1) / 2)
    origin = root.new_zeros(3)
    found = root_at(objective, origin, scales_at(objective, origin[None])[0].diag())
    torch.testing.assert_close(found, root, rtol=1e-4, atol=0)


def test_schedule_needs_agreeing_averages_at_two_rates():
    calm = RoundReport(0.0, 0.0, 0.0, 0.01, 0.01, 0.005, -1.0, 0.1)
    schedule = Schedule(tolerance=0.02, negligible_gain=0.01, least_halvings=2)
    rounds = [
        (calm._replace(gain=5.0), "falling", 1.0),
        (calm._replace(largest_shift=0.5, persistence=1.0), "drifting", 1.0),
        (calm, "stationary", 0.5),
        (calm._replace(rise=100.0), "rising", 0.25),
        (calm._replace(typical_shift=0.05), "stationary", 0.125),
    ]
    for evidence, verdict, rate in rounds:
        assert (schedule.judge(evidence), schedule.rate) == (verdict, rate)
        assert not schedule.converged
    schedule.judge(calm)
    assert schedule.converged
