"""Masks and integers that change at every step, in a result whose shape does not."""

import random

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyro_devguide as dg
from pyro_devguide.capture.ir.tape import Read
from pyro_devguide.capture.record import multinomial
from pyro_devguide.capture.record.following import Following
from pyro_devguide.capture.record.selections import Selection
from tests.support.paths import Y, adam, called_with, normal_mean, runs_model, same_path

pytestmark = pytest.mark.usefixtures("no_compiler")
BATCHES = torch.randn(40, 6, 5, generator=torch.Generator().manual_seed(0))
BATCHES[:, 0, 0], BATCHES[:, 1, 0] = 5.0, 4.0  # So that no mask is empty.


def replaced(x, z):
    out, mask = x * z, x + z > 0
    out[mask] = (x + z)[mask].log() * z.exp() - x[mask]
    return out.sum()


def rows_added_to(x, z):
    out = x.clone()
    out[x[:, 0] > z] += z * torch.arange(5.0)
    return out.square().sum()


def set_to_a_row(x, z):
    out = x.clone()
    out[..., x[0] > 0] = z * torch.ones(6, 1)
    return out.sin().sum()


@pytest.mark.parametrize(
    "cost",
    [
        *(replaced, rows_added_to, set_to_a_row),
        lambda x, z: (x * z)[x > 0].median(),
        lambda x, z: (x + z)[x[:, 0] > 0].mean(0).square().sum() + torch.var((x * z.exp())[x > z]),
        lambda x, z: torch.masked_select(x - z, x > z).sqrt().max(),
        lambda x, z: (x + z)[x[:, 0] > 0].sum(-1).logsumexp(0),
    ],
)
def test_a_mask_that_changes_is_captured_once(cost):
    def model(x):
        pyro.factor("cost", -cost(x, pyro.sample("z", dist.Normal(0.0, 1.0))))

    svi = same_path(called_with(model, lambda step: [BATCHES[step]]), steps=16)
    assert svi.compiled and svi._router.graphs.captures <= 2, svi.explain()


@pytest.mark.parametrize("seed", range(30))
def test_generated_uses_of_a_selection_have_torchs_values_and_gradients(seed):
    pick = random.Random(seed).choice
    steps = [
        pick(
            [
                torch.log,
                torch.abs,
                lambda s: s * w,
                lambda s: 1 / s,
                lambda s: torch.where(s > 1, s, w),
            ]
        ),
        pick([torch.tanh, lambda s: s.double(), lambda s: s - s.mean(), lambda s: s.flip(0)]),
        pick(
            [torch.sum, torch.mean, torch.std, torch.amin, torch.median, lambda s: s.prod(0).sum()]
        ),
    ]
    x, w = (BATCHES[seed].double().requires_grad_(), torch.tensor(1.5, requires_grad=True))
    index = pick([x > 0, (x > 0, ...), (slice(None), x[0] > 0), (..., x[0] > 0)])

    def run(is_followed):
        value = x[index]
        assert (type(value) is Selection) == is_followed
        value = value.clamp(min=0.1) if isinstance(index, tuple) else value
        for step in steps:
            value = step(value)
        return value + 0 * w

    with Following([Read(x > 0, "", 0, True)]).in_force():
        found = run(True)
    expected = run(False)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, [x, w]) for each in (found, expected)))


def test_the_number_of_selected_rows_is_not_taken_for_fixed():
    def model(x):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.factor("cost", -(z - len(x[x > z])).square() / 100)

    with pytest.warns(dg.CaptureWarning, match=r"mask that changes.*test_selections.py, line"):
        same_path(called_with(model, lambda step: [BATCHES[step]]), steps=8)


class Words(dist.Multinomial):
    def log_prob(self, value):
        if self._validate_args:
            self._validate_sample(value)
        return (self.logits * value).sum(-1)


def test_a_total_that_only_validation_reads_needs_no_recording_for_each_value():
    def model(counts):
        total = int(counts.max())
        logits = pyro.sample("z", dist.Normal(0.0, 1.0)) * Y
        assert isinstance(total, int)
        pyro.sample("words", Words(total * 3, logits=logits), obs=counts)
        pyro.factor("large", -logits.sum() if total >= 130 else logits.sum())

    svi = same_path(called_with(model, lambda step: [Y + 100 + step]), steps=60)
    assert not runs_model(lambda: svi.step(Y + 500)) and "int" not in globals()
    with pytest.raises(ValueError, match="support"):
        svi.step(Y * 0 + 500 + torch.tensor([0.0, 0.0, -501.0]))


def test_a_resample_of_a_size_that_is_drawn_is_captured():
    def model():
        total = int(dist.Uniform(1000.0, 3000.0).sample()) + 10
        counts = dist.Multinomial(total, probs=Y).sample()
        pyro.factor(
            "cost", counts.sum() - total - counts[2] / total + 0 * pyro.param("p", Y.clone()).sum()
        )

    svi = dg.SVI(model, lambda: None, adam(), dg.Trace_ELBO(), compile=True)
    losses = torch.tensor([svi.step() for _ in range(200)])
    assert svi.compiled and svi._router.graphs.captures == 1
    assert losses.mean().item() == pytest.approx(4 / 7, abs=0.004) and 0.008 < losses.std() < 0.015


def test_halving_gives_a_multinomials_moments():
    law = dist.Multinomial(2000, probs=torch.tensor([0.1, 0.0, 0.45, 0.3, 0.15]))
    with multinomial.by_halves():
        draws = law.sample([20_000])
    covariance = 2000 * (law.probs.diag() - law.probs.outer(law.probs))
    assert (draws.sum(-1) == 2000).all()
    torch.testing.assert_close(draws.mean(0), law.mean, atol=0.6, rtol=0)
    torch.testing.assert_close(draws.T.cov(), covariance, atol=15, rtol=0)


def test_a_check_for_nan_after_a_gamma_draw_is_validation():
    def model(y):
        rate = dist.Gamma(pyro.param("shape", torch.tensor(2.0)), 1.0).rsample()
        if (rate * y).isnan().any():
            raise ArithmeticError("mine")
        pyro.factor("cost", -rate)

    svi = dg.SVI(model, lambda y: None, adam(), dg.Trace_ELBO(), compile=True)
    assert svi.step(Y) and svi.step(Y) and svi.compiled
    with pytest.raises(ArithmeticError, match="mine"):
        svi.step(Y * torch.nan)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda step: poutine.scale(normal_mean, 1 + step / 10),
        lambda step: poutine.mask(poutine.condition(normal_mean, {"z": BATCHES[step, 2, 0]}), True),
    ],
    ids=["scale", "condition"],
)
def test_handlers_that_wrap_the_model_anew_are_compared_by_their_options(wrap):
    def guide(y):
        pyro.factor("cost", pyro.param("own", torch.ones(())).square(), has_rsample=True)

    def conditioned(step):
        return poutine.condition(wrap(step), {"z": Y[0]})

    ours, theirs = dg.JitTrace_ELBO(), pyro.infer.Trace_ELBO()
    for step in range(12):
        found, expected = (
            e.differentiable_loss(conditioned(step), guide, Y) for e in (ours, theirs)
        )
        torch.testing.assert_close(found, expected)
    assert not runs_model(lambda: ours.differentiable_loss(conditioned(13), guide, Y))
