"""Predictions and LOO for generated models, whose sizes coincide on purpose.

The models are linear and normal, so that every way of writing one has the same closed form.
"""

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.posteriors import close, errors, exact_fit

pytestmark = [
    pytest.mark.usefixtures("no_compiler"),
    pytest.mark.filterwarnings("ignore:.*refits did not pass"),  # Like the fits, they take no step.
]
few = settings(max_examples=3, phases=[Phase.generate])

DRAWS, OWN = 2000, 0.4
STYLES = ["plate", "two plates", "event", "loop", "factor"]
LINKS = {
    "index": lambda level, group: level[group],
    "gather": lambda level, group: level.gather(0, group),
    "product": lambda level, group: torch.eye(len(level))[group] @ level,
}


def linear_model(size, style, link, has_own):
    """With as many features and groups as fitted rows."""

    def model(x, group, y=None):
        with pyro.plate("features", size):
            weights = pyro.sample("weights", dist.Normal(0.0, 0.5))
        with pyro.plate("groups", size):
            level = pyro.sample("level", dist.Normal(0.0, 0.5))
        mean, rows, own = x @ weights + LINKS[link](level, group), len(x), dist.Normal(0.0, OWN)
        if style == "loop":
            for i in range(rows):
                centre = mean[i] + (pyro.sample(f"own_{i}", own) if has_own else 0)
                pyro.sample(f"y_{i}", dist.Normal(centre, 1.0), obs=None if y is None else y[i])
        elif style == "event":
            mean = mean + (pyro.sample("own", own.expand([rows]).to_event(1)) if has_own else 0)
            pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)
        else:
            plate = pyro.plate("rows", rows)
            with pyro.plate("units", rows) if style == "two plates" else plate:
                law = dist.Normal(mean + (pyro.sample("own", own) if has_own else 0), 1.0)
            with plate:
                if style == "factor" and y is not None:
                    pyro.factor("fit", law.log_prob(y))
                else:
                    pyro.sample("y", law, obs=y)

    return model


def predicted(result, *args):
    draws = [v for name, v in result.predictive(DRAWS, *args).items() if name.startswith("y")]
    return torch.cat([each.view(DRAWS, -1) for each in draws], 1)


@pytest.mark.parametrize("style", STYLES)
@few
@given(st.integers(2, 4), st.sampled_from(list(LINKS)), st.booleans(), st.integers(0, 99))
def test_each_row_gets_its_own_answer_however_the_model_is_written(style, size, link, own, seed):
    torch.manual_seed(seed)
    x, new_x = torch.randint(2, (2, size, size)).float()  # Single rows match by chance.
    group, new_group, y = torch.randperm(size), torch.randperm(size), torch.randn(size)
    new_x[0, 0] = 0.5
    result = exact_fit(linear_model(size, style, link, own), x, group, y)

    old, new = (torch.cat([a, torch.eye(size)[b]], 1) for a, b in [(x, group), (new_x, new_group)])
    noise = 1 + own * OWN**2
    precision = (old @ old.T / 4 + noise * torch.eye(size)).inverse()
    left_out = dist.Normal(y - precision @ y / precision.diag(), precision.diag().rsqrt())
    close(result.loo(50_000).pointwise, left_out.log_prob(y), 0.08)

    cross = new @ old.T / 4
    mean = cross @ precision @ y
    sd = (new.square().sum(1) / 4 + noise - (cross @ precision * cross).sum(1)).sqrt()
    # Reordered, with a row added, and alone. At the old size, effects of rows would be in doubt.
    orders = [[*range(size), 0], [0, *torch.randperm(size).tolist()], [0]]
    for order in orders + [[*range(size)][::-1]] * (not own):
        draws = predicted(result, new_x[order], new_group[order])
        assert max(errors(draws, mean[order], sd[order])) < 0.09


@settings(few, max_examples=5)
@given(st.integers(2, 3), st.booleans(), st.integers(0, 99))
def test_a_mixture_is_the_same_enumerated_or_marginal(size, in_a_loop, seed):
    torch.manual_seed(seed)
    shares, centres = dist.Dirichlet(torch.full([size], 3.0)).sample(), 3.0 * torch.arange(size)

    def enumerated(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 0.2))
        for i in range(len(x)) if in_a_loop else [slice(None)]:
            name = f"_{i}" * in_a_loop
            with pyro.poutine.scale(scale=1.0) if in_a_loop else pyro.plate("rows", len(x)):
                z = pyro.sample(
                    f"z{name}", dist.Categorical(shares), infer={"enumerate": "parallel"}
                )
                law = dist.Normal(centres[z] + slope * x[i], 1.0)
                pyro.sample(f"y{name}", law, obs=None if y is None else y[i])

    def marginal(x, y=None):
        means = centres + pyro.sample("slope", dist.Normal(0.0, 0.2)) * x[:, None]
        law = dist.MixtureSameFamily(
            dist.Categorical(shares.expand_as(means)), dist.Normal(means, 1.0)
        )
        with pyro.plate("rows", len(x)):
            pyro.sample("y", law, obs=y)

    x, y, new = torch.randn(size), centres + torch.randn(size), torch.randn(size + 1)
    first, second = (exact_fit(model, x, y) for model in (enumerated, marginal))
    close(first.loo().pointwise, second.loo().pointwise, 0.02)
    expected = predicted(second, new)
    assert max(errors(predicted(first, new), expected.mean(0), expected.std(0))) < 0.12
