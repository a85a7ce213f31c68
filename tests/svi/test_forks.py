"""Models whose Python goes different ways, by what it reads from tensors."""

import itertools
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyro_devguide as dg
from tests.support.paths import Y, adam, called_with, normal_mean, point_guide, same_path

pytestmark = pytest.mark.usefixtures("no_compiler")


def frozen(model, guide=lambda *args: None, **options):
    return dg.SVI(model, guide, pyro.optim.SGD({"lr": 0.0}), dg.Trace_ELBO(), **options)


def test_branch_on_a_parameter():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z, 1.0 if z < 1.5 else 0.3), obs=torch.tensor(6.0))

    assert same_path(called_with(model, lambda step: ())).compiled


def test_branch_on_a_draw_is_taken_as_often_as_it_should_be():
    """Were the step that leaves a graph to draw afresh, only a quarter would change sides."""

    def guide():
        pyro.param("unused", torch.tensor(0.0))
        side = 1.0 if torch.randn(()) > 0 else 0.0
        pyro.factor("side", torch.tensor(side), has_rsample=True)

    changes = 0
    for _ in range(15):
        svi = dg.SVI(lambda: None, guide, adam(), dg.SurrogateELBO(), compile=True)
        sides = [svi.step() for _ in range(9)]
        changes += sum(a != b for a, b in itertools.pairwise(sides))
    assert abs(changes - 60) < 3 * math.sqrt(120) / 2


def test_the_way_and_the_step_come_from_the_same_draws():
    """The loss spells out both what Python read and what the tensors held."""

    def model():
        first = torch.randint(3, ())
        second = torch.randint(2, ()) if first > 0 else torch.zeros((), dtype=torch.long)
        read = sum(1 for _ in range(first)) + 3 * [0, 1][second]
        pyro.factor("code", -(10.0 * read + first + 3 * second))

    svi, losses = frozen(model), []
    for _ in range(600):
        losses.append(round(svi.step()))
    assert svi.compiled and svi._router.graphs.captures == 5
    counts = [losses.count(11 * code) for code in (0, 1, 2, 4, 5)]
    assert sum(counts) == 600 and counts == pytest.approx([200, 100, 100, 100, 100], abs=36)


def test_a_loop_up_to_the_longest_sequence_of_a_subsample():
    lengths = torch.tensor([1, 2, 3, 4])

    def model():
        with pyro.plate("sequences", 4, subsample_size=2) as rows:
            for t in range(lengths[rows].max()):
                with poutine.mask(mask=t < lengths[rows]):
                    pyro.factor(f"y_{t}", -torch.tensor(10.0**t))

    svi, captured, losses = frozen(model), [], []
    for _ in range(240):
        losses.append(svi.step() / 2)
        captured.append(svi.compiled)
    pairs = {a + b for a, b in itertools.combinations([1, 11, 111, 1111], 2)}
    assert set(losses) == pairs and all(captured[-100:])
    assert [losses.count(pair) for pair in pairs] == pytest.approx([40] * 6, abs=18)


def test_an_integer_that_only_validation_uses_needs_no_graph_of_its_own():
    def model(x):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.Multinomial(int(x.sum()), logits=z * Y), obs=x)

    svi = same_path(called_with(model, lambda step: (Y + step % 7,)))
    assert svi.compiled and "Captures: 2" in svi.explain()
    with pytest.raises(ValueError, match="'x'"):
        svi.step(torch.tensor([-1.0, 4.0, 4.0]))


@pytest.mark.parametrize(
    "use",
    [
        lambda y, n: normal_mean(y / n),
        lambda y, n: normal_mean(y + math.sqrt(n)),
        lambda y, n: normal_mean(y + [Y, 2 * Y, Y + 5][n - 4]),
        lambda y, n: normal_mean(y + pyro.param(f"shift_{n}", torch.tensor(0.0))),
    ],
)
def test_ways_share_a_graph_only_if_they_compute_the_same(use):
    model = called_with(lambda y: use(y, int(y.max())), lambda step: (Y + step % 3,))
    assert same_path(model).compiled


def test_ways_that_never_recur_are_left_eager():
    def model():
        for i in pyro.plate("rows", 1000, subsample_size=2):
            pyro.factor(f"y_{i}", -torch.tensor(math.sqrt(i)))

    svi = frozen(model)
    with pytest.warns(dg.CaptureWarning, match=r"would not pay.*test_forks.py, line \d+"):
        for _ in range(310):
            svi.step()
    assert svi._router.graphs.captures == 0


def test_a_rare_way_does_not_cost_the_common_one_its_graph():
    svi = dg.SVI(lambda y: normal_mean(y[: int(y[0])]), point_guide, adam(), dg.Trace_ELBO())
    for step in range(200):
        svi.step(Y + 1 + (step % 40 == 39))
    svi.step(Y + 1)
    assert svi.compiled
