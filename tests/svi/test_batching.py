"""The size of a captured step does not follow the number of sites, and its losses are Pyro's."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide

import pyro_devguide as dg
from benchmarks import workloads
from tests.support.paths import adam, same_path

pytestmark = pytest.mark.usefixtures("no_compiler")


def captured(model, guide, *args, elbo=None):
    svi = dg.SVI(model, guide, adam(), elbo or dg.SurrogateELBO(), compile=True)
    svi.step(*args)
    assert svi.compiled
    return svi._router.current.step


def size(workload, count, guide=dg.AutoNormal):
    pyro.clear_param_store()
    model, args = workload(count)
    return captured(model, guide(model), *args).program.size


@pytest.mark.parametrize(
    ("workload", "count"),
    [
        (workloads.wide, 20),
        (workloads.chain, 20),
        pytest.param(workloads.ragged, 60, marks=pytest.mark.slow),
        pytest.param(workloads.mixed, 6, marks=pytest.mark.slow),
    ],
)
def test_three_times_the_sites_take_no_more_operators(workload, count):
    assert size(workload, 3 * count) <= 1.1 * size(workload, count)


def test_groups_of_sixty_sizes_share_their_operators():
    assert size(workloads.ragged, 60) < 1.5 * size(workloads.wide, 60)


def test_joint_guide_is_batched_too():
    small, large = (size(workloads.wide, count, dg.AutoDiagonalNormal) for count in (20, 60))
    assert large <= 1.1 * small


def test_only_the_recurrence_itself_grows():
    """Each turn has three operators that depend on the last, and some sixty that hang off it."""
    steps = []
    for count in (20, 60):
        pyro.clear_param_store()
        model, args = workloads.recurrent(count)
        steps.append(captured(model, dg.AutoNormal(model), *args).batched_operators)
    assert steps[1] - steps[0] <= 3 * 40


@pytest.mark.parametrize(
    ("workload", "count"),
    [
        (workloads.wide, 20),
        (workloads.chain, 20),
        (workloads.ragged, 45),
        (workloads.mixed, 2),
        (workloads.recurrent, 20),
        (workloads.gru, 10),
    ],
)
def test_losses_are_stock_pyros(workload, count):
    def scenario():
        model, args = workload(count)
        guide = autoguide.AutoDelta(model, autoguide.init_to_feasible)
        guide(*args)
        return model, guide, lambda step, svi: svi.step(*args)

    assert same_path(scenario, lambda: pyro.optim.SGD({"lr": 0.003}), steps=4).compiled


def test_a_shared_matrix_is_never_copied_for_each_site():
    def model():
        weights = pyro.param("weights", lambda: torch.randn(40, 40))
        for i in range(30):
            z = pyro.sample(f"z_{i}", dist.Normal(torch.zeros(40), 1.0).to_event(1))
            pyro.sample(f"y_{i}", dist.Normal(weights @ z, 1.0).to_event(1), obs=torch.ones(40))

    nodes = captured(model, dg.AutoDiagonalNormal(model)).program.tape.nodes
    assert max(value.size for node in nodes for value in node.outputs) < 3 * 40 * 40


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"baseline": {"use_decaying_avg_baseline": True}}, marks=pytest.mark.slow),
        pytest.param({"baseline": "leave_one_out", "num_particles": 2}, marks=pytest.mark.slow),
        {"estimator": "gumbel_softmax"},
        pytest.param({"estimator": "disarm"}, marks=pytest.mark.slow),
    ],
)
def test_every_estimator_is_batched_and_finds_the_posterior(options):
    def programs(count):
        def model():
            for i in range(count):
                coin = pyro.sample(f"coin_{i}", dist.Bernoulli(0.5))
                pyro.sample(f"y_{i}", dist.Normal(coin, 1.0), obs=torch.tensor(1.5))

        def guide():
            logits = pyro.param("logits", lambda: torch.zeros(count))
            for i in range(count):
                pyro.sample(f"coin_{i}", dist.Bernoulli(logits=logits[i]))

        return model, guide

    small = captured(*programs(17), elbo=dg.SurrogateELBO(**options)).program.size
    pyro.clear_param_store()
    optim = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99})
    svi = dg.SVI(*programs(34), optim, dg.SurrogateELBO(**options), compile=True)
    for _ in range(300):
        svi.step()
    assert svi._router.current.step.program.size <= 1.1 * small
    if options.get("estimator") != "gumbel_softmax":  # Which is biased.
        assert pyro.param("logits").mean().item() == pytest.approx(1.0, abs=0.15)


@pytest.mark.usefixtures("no_compiler")
def test_a_small_subsample_of_many_rows_is_uniform_and_draws_no_permutation():
    visits = torch.zeros(5000)

    def model():
        with pyro.plate("rows", len(visits), subsample_size=100) as rows:
            visits.index_add_(0, rows, torch.ones(100))
            pyro.factor("repeats", -(rows[:, None] == rows).sum(-1).float())

    svi = dg.SVI(model, lambda: None, pyro.optim.SGD({"lr": 0}), dg.Trace_ELBO(), compile=True)
    assert {svi.step() for _ in range(500)} == {5000}
    assert svi._router.current.step.inputs.noise_size == 100
    assert visits.view(5, -1).mean(-1).tolist() == pytest.approx([10] * 5, abs=0.35)
    assert visits.var().item() == pytest.approx(10 * 0.98, rel=0.07)
