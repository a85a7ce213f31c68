"""Local latents under subsampling: z ~ N(0, 1) and y ~ N(z, 1), so z | y ~ N(y / 2, 1 / 2)."""

import itertools
import random

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyro_devguide as dg
from tests.support.guides import MESSENGERS, close, families, particles, train

Y = torch.tensor([-4.0, -2.0, 0.0, 2.0, 4.0, 6.0])
TO_MEANS = dg.init_to_value(values={"z": Y / 2})


def observe(rows):
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(z, 1.0), obs=Y[rows])
    return z, rows


def by_size(batch_size=3):
    with pyro.plate("rows", 6, subsample_size=batch_size) as rows:
        return observe(rows)


def by_argument(rows):
    with pyro.plate("rows", 6, subsample=rows):
        return observe(rows)


def by_torch():
    return by_argument(torch.randperm(6)[:3])


def by_python():
    return by_argument(torch.tensor(random.sample(range(6), 3)))


def assert_rows_match(model, guide, *args):
    trace = poutine.trace(guide).get_trace(*args)
    z, rows = poutine.replay(model, trace)(*args)
    close(z, Y[rows] / 2, atol=0.01)
    assert trace.nodes["z"]["scale"] == 6 / len(rows)
    return tuple(rows.tolist())


NARROW = families("normal", "diagonal", "multivariate", "low_rank", "structured", "gaussian")


@NARROW
def test_each_row_has_its_own_parameter_whoever_draws_the_rows(family):
    calls = {
        by_size: [(3,), (2,), (None,), (4,)],
        by_argument: [(torch.tensor(rows),) for rows in ([0, 1], [5, 3, 2], [5, 4, 3, 2, 1, 0])],
        by_torch: [()] * 4,
        by_python: [()] * 4,
    }
    for model, arguments in calls.items():
        pyro.clear_param_store()
        guide = family(model, init_loc_fn=TO_MEANS, init_scale=1e-4)
        assert len({assert_rows_match(model, guide, *args) for args in arguments}) > 1
        close(guide.median()["z"], Y / 2, atol=0.01)


def test_subsampling_may_start_after_the_first_call():
    guide = dg.AutoDelta(by_size, TO_MEANS).initialize(None)
    assert len(assert_rows_match(by_size, guide, 2)) == 2


@families("delta", "multivariate", "structured", "gaussian", *MESSENGERS)
def test_training_on_batches_reaches_every_row(family):
    guide = family(by_size)
    train(by_size, guide, 160, lr=0.2, elbo=particles(32))
    close(guide.median()["z"], Y / 2, atol=0.25)
    if family is not dg.AutoDelta:
        low, high = guide.quantiles([0.1587, 0.8413])["z"]
        close((high - low) / 2, [0.5**0.5] * 6, atol=0.25)


@families(*MESSENGERS)
def test_messenger_summaries_cover_rows_that_were_not_passed(family):
    rows = torch.tensor([4, 1])
    guide = family(by_argument, init_loc_fn=TO_MEANS, init_scale=1e-3)
    close(guide.median(rows)["z"], Y / 2, atol=0.01)
    close(guide.quantiles([0.5], rows)["z"][0], Y / 2, atol=0.01)


@families("delta", "normal", "diagonal", "normal_messenger")
def test_a_shuffle_of_all_rows(family):
    """``pyro.subsample`` leaves data in order when it is given all rows, and indexing does not."""

    def by_pyro(rows):
        with pyro.plate("rows", 6, subsample=rows):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=pyro.subsample(Y, event_dim=0))

    rows = torch.tensor([3, 0, 5, 1, 2, 4])
    options = {} if family is dg.AutoDelta else {"init_scale": 1e-4}
    for model, expected in ((by_argument, Y[rows] / 2), (by_pyro, Y / 2)):
        pyro.clear_param_store()
        close(family(model, init_loc_fn=TO_MEANS, **options)(rows)["z"], expected, atol=0.01)


@families("normal", "diagonal", "gaussian")
def test_create_plates(family):
    def model():
        with pyro.plate("rows", 6) as rows:
            return observe(rows)

    def create_plates():
        return pyro.plate("rows", 6, subsample_size=2)

    guide = family(model, init_loc_fn=TO_MEANS, init_scale=1e-4, create_plates=create_plates)
    assert len(assert_rows_match(model, guide)) == 2
    close(guide.quantiles([0.5])["z"][0], Y / 2, atol=0.01)


def test_rows_from_an_iterator_are_refused():
    batches = itertools.cycle(torch.arange(6).split(3))
    with pytest.raises(ValueError, match=r"plate 'rows'.*as an argument"):
        dg.AutoNormal(lambda: by_argument(next(batches)))()


@families("delta", "diagonal")
def test_subsampled_sequential_plate(family):
    def model():
        for i in pyro.plate("rows", 6, subsample_size=2):
            z = pyro.sample(f"z_{i}", dist.Normal(0.0, 1.0))
            pyro.sample(f"y_{i}", dist.Normal(z, 1.0), obs=Y[i])

    guide = family(model)
    train(model, guide, 150, lr=0.4, elbo=particles(16, nesting=0))
    close(torch.stack(list(guide.median().values())), Y / 2, atol=0.3)


def test_two_plates_and_a_plate_without_a_size():
    values = torch.arange(12.0).reshape(3, 4)

    def model():
        outer = pyro.plate("i", 3, subsample_size=2, dim=-2)
        with outer as i, pyro.plate("j", 4, subsample_size=3, dim=-1) as j:
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("free"):
            pyro.sample("u", dist.Normal(torch.zeros(5), 1.0))
        return z, values[i][:, j]

    for family in (dg.AutoDelta, dg.AutoLaplaceApproximation):
        guide = family(model, dg.init_to_value(values={"z": values}))
        close(*poutine.replay(model, poutine.trace(guide).get_trace())())


@pytest.mark.parametrize("model, args", [(by_size, ()), (by_argument, (torch.tensor([1, 2]),))])
def test_curvature_covers_all_rows(model, args):
    guide = dg.AutoLaplaceApproximation(model, TO_MEANS).laplace_approximation(*args)
    close(guide.get_posterior().covariance_matrix, torch.eye(6) / 2)
    assert len(guide(*args)["z"]) < 6


def test_curvature_of_a_global_site_uses_every_observation():
    weights = torch.arange(1.0, 7.0)

    def model():
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 6, subsample_size=2) as rows:
            pyro.sample("y", dist.Normal(w * weights[rows], 1.0), obs=Y[rows])

    posterior = dg.AutoLaplaceApproximation(model).laplace_approximation().get_posterior()
    close(posterior.variance, [1 / 92])


def test_curvature_refuses_a_batch_of_data():
    def model(rows, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 6, subsample=rows):
            pyro.sample("y", dist.Normal(w, 1.0), obs=y)

    guide = dg.AutoLaplaceApproximation(model)
    with pytest.raises(ValueError, match="full data"):
        guide.laplace_approximation(torch.tensor([0, 1]), Y[:2])
    close(guide.laplace_approximation(torch.arange(6), Y).get_posterior().variance, [1 / 7])


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_pairs_each_row_with_its_own_latent(parallel):
    def model():
        with pyro.plate("rows", 6, subsample_size=3) as rows:
            pyro.deterministic("gap", pyro.sample("z", dist.Normal(0.0, 1.0)) - Y[rows] / 2, 0)

    guide = dg.AutoDelta(model, TO_MEANS)
    gap = dg.Predictive(model, guide=guide, num_samples=2, parallel=parallel)()["gap"]
    close(gap, torch.zeros(2, 6))


def test_plate_keeps_its_device(device):
    def model():
        with pyro.plate("rows", 6, subsample_size=3, device=device) as rows:
            pyro.sample("z", dist.Normal(torch.zeros((), device=rows.device), 1.0))
        return rows

    trace = poutine.trace(dg.AutoNormal(model)).get_trace()
    assert poutine.replay(model, trace)().device == device


def test_plate_that_changes_its_size_is_named():
    def model(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    guide = dg.AutoNormal(model).initialize(Y)
    with pytest.raises(ValueError, match=r"'rows' had 6 rows.*now has 1"):
        train(model, guide, 1, Y[:1])
