"""Kinds of operator that a naive record would get wrong."""

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.nn import functional

from pyro_devguide.capture import Uncapturable
from pyro_devguide.capture.function import CapturedFunction
from pyro_devguide.rng import borrowed_generators
from tests.support.graphs import assert_replays, capture

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


def hooked(w, x):
    y = w * x
    y.register_hook(lambda gradient: gradient.clamp(max=0.1))
    return y.exp()


def clamped_behind_autograd(w, x):
    y = w * x
    y.detach().clamp_(min=0.5)
    return y * y


def view_made_without_gradient(w, x):
    with torch.no_grad():
        view = w.view(-1)
    return view * w


def inner_gradient(w, x):
    (slope,) = torch.autograd.grad((w * x).sin().sum(), w, create_graph=True)
    return slope**2


def masked_assignment(w, x):
    y = w * x
    y[y > 0.6] = 2.0
    return y


def promoted_in_place(w, x):
    y = w.float()
    y *= x
    return y.double().detach().round(decimals=3) + w


CASES = {
    "custom backward": lambda w, x: Reversed.apply(w) * x,
    "hook": hooked,
    "clamped behind autograd": clamped_behind_autograd,
    "view without gradient": view_made_without_gradient,
    "inner gradient": inner_gradient,
    "masked assignment": masked_assignment,
    "promoted in place": promoted_in_place,
    ".data": lambda w, x: w.data * w,
    "tensor of tensors": lambda w, x: w[:2] * torch.tensor([x[0], 2.0], dtype=x.dtype),
    "sampled index": lambda w, x: torch.outer(w, x)[..., distributions.Categorical(x).sample()],
    "one-hot draw": lambda w, x: w * distributions.OneHotCategorical(x).sample(),
    "mask from data": lambda w, x: w[x > -1] * x.masked_select(x > -1),
    "dropout": lambda w, x: functional.dropout(w * x, 0.5),
    "permutation": lambda w, x: w[torch.randperm(4)[:2]],
    "cholesky": lambda w, x: torch.linalg.cholesky(torch.outer(w, w) + x.diag()),
    "array": lambda w, x: w * torch.from_numpy(np.arange(8.0)[::2]),
    "other dtype's bits": lambda w, x: w * (x.view(torch.int64) > 0),
    "empty": lambda w, x: torch.cat([(w[:0] * 2).expand(3, 0).sum(0), w * x]),
    "unused infinite slope": lambda w, x: torch.stack(
        [(w[i] - w[i].detach() + i).sqrt() for i in range(1, 4)]
        + [(w[0] - w[0].detach() + 0).sqrt().detach()]
    ),
    "stack along the last dim": lambda w, x: (
        torch.stack([w * i for i in range(12)], -1) * torch.arange(12)
    ),
    "cat of unequal pieces": lambda w, x: torch.cat(
        [torch.outer(x, w[: 1 + i % 3]) for i in range(12)], 1
    ).cumsum(1),
}


@pytest.fixture
def w():
    return torch.rand(4, dtype=torch.float64).add(0.2).requires_grad_()


@pytest.fixture
def x():
    return torch.rand(4, dtype=torch.float64) + 0.2


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("compiled", [False, True], ids=["replay", "native"])
def test_gradients_survive(name, compiled, w, x):
    assert_replays(lambda: CASES[name](w, x).sum(), [w], [x], compiled=compiled)


@pytest.mark.parametrize("layer", [nn.LSTMCell, nn.GRUCell, nn.LSTM, nn.GRU, nn.Bilinear])
def test_layers(layer):
    net = (layer(3, 3, 2) if layer is nn.Bilinear else layer(3, 2)).double()
    x = torch.randn(6, 1, 3, dtype=torch.float64)

    def loss():
        outputs = [net(row, row) if layer is nn.Bilinear else net(row) for row in x]
        return sum(output[0].sum() for output in outputs)

    assert_replays(loss, list(net.parameters()), [x])


def test_running_statistics_advance_once_a_run():
    ours, reference, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(5, 3)
    step = capture(lambda: ours(x).pow(3).sum())
    for _ in range(3):
        step.run()
        reference(x)
    torch.testing.assert_close(ours.state_dict(), reference.state_dict())


@pytest.mark.parametrize("family", [distributions.Dirichlet, lambda a: distributions.Gamma(a, 1.0)])
def test_implicit_gradients_are_unbiased(family):
    alphas = torch.tensor([[1.0, 2.0, 3.0]] * 50, requires_grad=True)
    step = capture(lambda: sum(family(alpha).rsample()[0] for alpha in alphas))
    mean = torch.stack([step.gradients(step.run()[0])[0][1] for _ in range(100)]).mean((0, 1))
    (exact,) = torch.autograd.grad(family(alphas).mean[:, 0].sum(), alphas)
    torch.testing.assert_close(mean, exact[0], atol=0.03, rtol=0)
    assert step.program.size < 150


def test_equal_draws_are_not_merged(w):
    def loss():
        first, second = (torch.poisson(torch.full((50,), 9.0)) + torch.rand(50) for _ in range(2))
        return (first - second).square().mean() + 0 * w.sum()

    step = capture(loss)
    losses = torch.stack([step.run()[0][0].clone() for _ in range(100)])
    assert losses.mean().item() == pytest.approx(2 * (9 + 1 / 12), rel=0.08)
    assert len(losses.unique()) == 100


def test_reparameterised_categorical_has_the_right_law(w):
    probs = torch.tensor([0.1, 0.0, 0.3, 0.6], dtype=torch.float64)
    step = capture(lambda: w[torch.multinomial(probs, 1000, True)].mean())
    shares = torch.stack([step.gradients(step.run()[0])[0][1] for _ in range(20)]).mean(0)
    torch.testing.assert_close(shares, probs, atol=0.015, rtol=0)
    assert shares[1] == 0


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda w: w * w.tolist()[0], "read into Python"),
        (lambda w: w * w.detach().numpy()[0], "read into Python"),
        (lambda w: (w * 4).long().bincount(), "shape"),
        (lambda w: w * torch.rand(4, generator=torch.Generator()), "Generator"),
        (lambda w: w.detach().mul_(1) * w, "parameter in place"),
    ],
)
def test_refusals_name_the_cause_and_the_line(function, cause, w):
    with pytest.raises(Uncapturable, match=rf"{cause}.*test_operators\.py, line"):
        capture(lambda: function(w).sum())


@pytest.mark.parametrize("read", [lambda w: float(w[0]), lambda w: torch.Tensor([w[0]])])
def test_a_step_holds_only_for_the_number_that_python_read(read, w):
    step = capture(lambda: (w * read(w.detach())).sum())
    assert step.run()[1]
    w.detach().add_(1)
    assert not step.run()[1]


@pytest.mark.parametrize("compiled", [False, True], ids=["replay", "native"])
@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_index_out_of_range_fails_an_assumption(w, compiled, bad):
    index = torch.tensor([0, 3])
    step = capture(lambda: w[index].sum(), compiled=compiled)
    index[1] = bad
    (loss, _), valid = step.run()
    assert loss.isnan() and not valid


def mapped(function, points, independent=False):
    return function.map(len(points), [points], [], independent)[0]


def test_mapped_function_has_a_hessian_and_reads_tensors_live():
    centres = torch.arange(40.0)
    function = CapturedFunction.record(
        lambda z: [sum((z[i] - centres[i]) ** 4 for i in range(40))], torch.ones(40)
    )
    centres += 1
    hessian = torch.autograd.functional.hessian(
        lambda z: mapped(function, z[None])[0][0], torch.zeros(40)
    )
    torch.testing.assert_close(hessian, torch.diag(12 * centres**2))
    points = torch.randn(3, 40)
    torch.testing.assert_close(mapped(function, points)[0], ((points - centres) ** 4).sum(1))


def test_mapped_bernoulli_terms_have_the_gradients_of_single_ones():
    y = torch.tensor([0.0, 1.0, 1.0])

    def terms(logits):
        return [distributions.Bernoulli(logits=logits).log_prob(y)]

    points = torch.tensor([[-90.0, 0.0, 3.0], [90.0, -90.0, 0.0]], requires_grad=True)
    actual, (expected,) = mapped(CapturedFunction.record(terms, y), points)[0], terms(points)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(t.sum(), points) for t in (actual, expected)))


def test_mapped_function_draws_anew_for_each_row():
    function = CapturedFunction.record(
        lambda z: [z + torch.randn(()), torch.randperm(9)], torch.zeros(())
    )
    noise, orders = mapped(function, torch.zeros(2000), independent=True)
    assert noise.std().item() == pytest.approx(1, abs=0.06)
    assert (orders.sort().values == torch.arange(9)).all() and len(orders.unique(dim=0)) > 1900


def test_mapped_function_of_a_slice_can_be_captured(w):
    table = torch.rand(4, 3, dtype=torch.float64)
    columns = table[:, 1:]
    function = CapturedFunction.record(lambda z: [(z @ columns).sum()], w)
    assert_replays(lambda: mapped(function, w[None])[0][0], [w], [table])


def test_capturing_leaves_the_generator_alone(w):
    with borrowed_generators():
        expected = torch.rand(3)
    capture(lambda: (w * torch.randn(4) * torch.poisson(w.detach())).sum())
    assert torch.equal(torch.rand(3), expected)
