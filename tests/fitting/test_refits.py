"""``loo`` and ``kfold`` against exact refits, on a grid or in closed form."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from tests.support.posteriors import close, exact_fit, quiet_fit

MARKED = {"enumerate": "parallel"}


def on_grid(log_prior, terms, folds=None):
    """From terms of shape ``(grid, rows)``, each row's density in a fit without its fold."""
    folds = torch.arange(terms.shape[1]) if folds is None else folds
    without = log_prior[:, None] + terms @ (folds[:, None] != folds).to(terms)
    return (without + terms).logsumexp(0) - without.logsumexp(0)


def test_censored_rows():
    def model(time, event):
        rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
        with pyro.plate("rows", len(time)):
            pyro.sample("time", dist.Exponential(rate).mask(event), obs=time)
            pyro.factor("survived", torch.where(event, 0.0, -rate * time))

    time = dist.Exponential(0.7).sample([30]).clamp(max=1.0)
    event, rate, folds = time < 1, torch.linspace(0.005, 4, 800), torch.arange(30) % 3
    prior, terms = (
        dist.Gamma(2.0, 2.0).log_prob(rate),
        rate.log()[:, None] * event - rate[:, None] * time,
    )
    result = dg.fit(model, time, event)
    close(result.loo().pointwise, on_grid(prior, terms), 0.02)
    close(result.kfold(groups=folds).pointwise, on_grid(prior, terms, folds), 0.03)
    tree = result.to_datatree(20)
    drawn = torch.tensor(tree["posterior"]["rate"].values)[..., None]
    close(tree["log_likelihood"]["time"].values, drawn.log() * event - drawn * time, 1e-5)


def test_latent_classes_with_two_items_in_a_row():
    chances = torch.tensor([[0.1, 0.2], [0.9, 0.7]])

    def model(first, second):
        share = pyro.sample("share", dist.Beta(2.0, 2.0))
        with pyro.plate("rows", len(first)):
            z = pyro.sample("z", dist.Bernoulli(share), infer=MARKED).long()
            pyro.sample("first", dist.Bernoulli(chances[z, 0]), obs=first)
            pyro.sample("second", dist.Bernoulli(chances[z, 1]), obs=second)

    y = torch.bernoulli(chances[torch.arange(24) % 3 // 2])
    share, folds = torch.linspace(0.001, 0.999, 500), torch.arange(24) // 12
    shares, items = torch.stack([1 - share, share], 1), dist.Bernoulli(chances[:, None]).log_prob(y)
    prior, terms = dist.Beta(2.0, 2.0).log_prob(share), (shares @ items.sum(-1).exp()).log()
    result = dg.fit(model, *y.T)
    close(result.loo().pointwise, on_grid(prior, terms), 0.02)
    close(result.kfold(groups=folds).pointwise, on_grid(prior, terms, folds), 0.03)
    # An item is predicted from the other in its row.
    joint, other = prior + terms.sum(1), (shares @ items[..., 1].exp()).log()
    close(
        result.loo(sites=["first"]).pointwise,
        joint.logsumexp(0) - (joint[:, None] - terms + other).logsumexp(0),
        0.02,
    )


def test_a_hidden_markov_model_leaves_out_one_step_at_a_time():
    moves = torch.tensor([[0.9, 0.1], [0.3, 0.7]])

    def model(y):
        gap, state = pyro.sample("gap", dist.Normal(3.0, 0.3)), 0
        for t in pyro.markov(range(len(y))):
            state = pyro.sample(f"state_{t}", dist.Categorical(moves[state]), infer=MARKED)
            pyro.sample(f"y_{t}", dist.Normal(gap * state, 1.0), obs=y[t])

    y, gap = torch.tensor([0.2, 2.9, 3.5, 1.4, -0.5]), torch.linspace(1.5, 4.5, 100)[:, None]
    paths = torch.tensor([*itertools.product([0, 1], repeat=5)])
    steps = moves[torch.cat([0 * paths[:, :1], paths[:, :-1]], 1), paths].log().sum(1)
    prior = (dist.Normal(3.0, 0.3).log_prob(gap) + steps).flatten()
    terms = dist.Normal(gap[..., None] * paths, 1.0).log_prob(y).flatten(0, 1)
    result, folds = dg.fit(model, y), torch.tensor([0, 0, 1, 1, 0])
    close(result.loo().pointwise, on_grid(prior, terms), 0.02)
    close(result.kfold(groups=folds).pointwise, on_grid(prior, terms, folds), 0.03)


def normal_refits(covariance, y, folds):
    terms = []
    for i, fold in enumerate(folds):
        rest = folds != fold
        gains = torch.linalg.solve(covariance[rest][:, rest], covariance[rest, i])
        sd = (covariance[i, i] - gains @ covariance[rest, i]).sqrt()
        terms.append(dist.Normal(gains @ y[rest], sd).log_prob(y[i]))
    return torch.stack(terms)


def panel(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
    with pyro.plate("subjects", len(y), dim=-2):
        level = pyro.sample("level", dist.Normal(mean, 1.0))
        with pyro.plate("visits", y.shape[1]):
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)


@pytest.mark.parametrize("guide", [None, dg.AutoMultivariateNormal])
def test_whole_subjects_of_a_hierarchical_model(device, guide, no_inductor):
    y, subject = torch.tensor([[0.1, 0.9], [2.0, 3.1], [1.2, 0.4]]), torch.arange(6) // 2
    covariance = 4 + (subject[:, None] == subject) + torch.eye(6)
    result = exact_fit(panel, y.to(device), guide=guide and guide(panel))
    before = result.draws(3, seed=0)
    with pytest.warns(dg.FitWarning, match="3 of 3 refits did not pass"):  # They took no steps.
        found = result.kfold(groups=["a", "b", "c"])
    close(found.pointwise, normal_refits(covariance, y.flatten(), subject), 0.06)
    assert found.refitted.all() and found.pareto_k.isnan().all() and found.p_loo > 1
    torch.testing.assert_close(result.draws(3, seed=0), before)
    with pytest.raises(ValueError, match="a label for each of the 6 observations"):
        result.kfold(groups=[0, 1])


def test_rows_with_their_own_latent_values_are_refitted():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
        level = pyro.sample("level", dist.Normal(mean, 1.0).expand([len(y)]).to_event(1))
        pyro.sample("y", dist.Normal(level, 0.2).to_event(1), obs=y)

    y = torch.tensor([0.1, 2.0, 1.2])
    loo = dg.fit(model, y).loo()
    assert loo.refitted.all()
    close(loo.pointwise, normal_refits(4 + 1.04 * torch.eye(3), y, torch.arange(3)), 0.12)


def test_trained_parameters_are_ranked_by_refits_and_left_as_they_were():
    layer = torch.nn.Linear(12, 1, bias=False)

    def on_noise(x, y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.module("layer", layer)(x)[:, 0], 1.0), obs=y)

    def null(x, y):
        mean = pyro.sample("mean", dist.Normal(0.0, 0.01))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    x, y = torch.randn(30, 12), torch.randn(30)
    fits = {"null": dg.fit(null, x, y), "noise": dg.fit(on_noise, x, y)}
    weight, folds = layer.weight.detach().clone(), torch.arange(30) % 3
    with pytest.warns(dg.FitWarning, match="too high.*layer.*kfold"):
        assert fits["noise"].loo().elpd > fits["null"].loo().elpd
    slopes = [torch.linalg.lstsq(x[folds != k], y[folds != k]).solution for k in range(3)]
    expected = dist.Normal((x * torch.stack(slopes)[folds]).sum(1), 1.0).log_prob(y)
    close(fits["noise"].kfold(groups=folds).pointwise, expected, 0.05)
    assert list(dg.compare(fits).index) == ["null", "noise"]
    assert layer.weight.equal(weight) and pyro.param("layer$$$weight") is layer.weight


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_devguide.FitWarning")
@pytest.mark.parametrize(
    "options",
    [
        lambda model: {"batch_size": 8},
        lambda model: {"kwargs": {"batch": 8}},
        lambda model: {"refine": True},
        lambda model: {"guide": dg.AutoNormalMessenger(model)},
        lambda model: {"guide": dg.AutoNormal(model), "optimizer": pyro.optim.Adam({"lr": 0.01})},
    ],
)
def test_refits_take_the_options_of_their_fit(options):
    def model(y, batch=None):
        mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(y), subsample_size=batch) as rows:
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])

    y, folds = torch.linspace(-1, 1, 20), torch.arange(20) // 10
    found = quiet_fit(model, y, **options(model)).kfold(groups=folds)
    close(found.pointwise, normal_refits(4 + torch.eye(20), y, folds), 0.08)
