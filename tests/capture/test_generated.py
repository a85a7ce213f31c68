"""Generated loop programs give autograd's gradients, whichever passes are switched on."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_devguide.capture.ir.tape import Passes
from tests.support.graphs import assert_replays


def patched(a, b, i, s):
    out = a.clone()
    out[i % 3] = b[0]
    out[1:] += b[:2]
    return out


def without_gradient(a, b, i, s):
    with torch.no_grad():
        frozen = b.sin()
    return a * frozen


def through_buffer(a, b, i, s):
    s["buffer"][i] = a
    return b + s["buffer"][i - 1].clone()


LINES = [
    lambda a, b, i, s: a + b,
    lambda a, b, i, s: (a * b).tanh(),
    lambda a, b, i, s: a * (0.1 * i + 0.3) - i,
    lambda a, b, i, s: (a * a + 1) ** (0.1 * i),
    lambda a, b, i, s: a + b.detach(),
    lambda a, b, i, s: a + torch.randn_like(b),
    lambda a, b, i, s: a * torch.bernoulli(b.detach().sigmoid()),
    lambda a, b, i, s: s["weight"] @ a,
    lambda a, b, i, s: torch.nn.functional.linear(a, s["weight"].t(), b),
    lambda a, b, i, s: a * s["data"][i],
    lambda a, b, i, s: a * s["data"].t()[i % 3, (5 * i) % len(s["data"])],
    lambda a, b, i, s: a + s["data"][: 1 + i % 3].sum(0),
    lambda a, b, i, s: a * s["own"][i],
    lambda a, b, i, s: a + s["own"][(i * i) % len(s["own"])],
    lambda a, b, i, s: a.softmax(0) * b.logsumexp(0),
    lambda a, b, i, s: (a[:, None] * b).t().reshape(-1)[2:5],
    lambda a, b, i, s: torch.stack([a[0], b[2], a[1]]),
    lambda a, b, i, s: torch.cat([a, b]).unfold(0, 3, 1)[i % 4],
    lambda a, b, i, s: torch.where(a > 0, b, a.sum().expand(3)),
    lambda a, b, i, s: a.sort()[0] + b.max(0)[0],
    lambda a, b, i, s: a if i % 3 else b.cos(),
    lambda a, b, i, s: (a + s["carry"]).tanh(),
    lambda a, b, i, s: a + (s["data"][: 1 + i].t() * b[:, None] - a[0]).sin().sum(),
    lambda a, b, i, s: a * torch.where(s["data"][i:, 0] > 0, b[1], s["data"][i:, 1]).sum(0),
    lambda a, b, i, s: a + (s["data"][i // 2 :, 2] < b[0] + 1).all() * b,
    lambda a, b, i, s: a + (s["data"][: 1 + i] @ b).sin().dot((s["data"][: 1 + i] * a).sum(-1)),
    lambda a, b, i, s: a * s["weight"][i % 3] + s["weight"][-2:, i % 2 :: 2].sum(),
    patched,
    without_gradient,
    through_buffer,
]
PICKS = st.tuples(st.sampled_from(LINES), st.integers(0, 9), st.integers(0, 9))
PASSES = st.one_of(st.just(Passes()), st.builds(Passes, *[st.booleans()] * 4))


@settings(max_examples=100)
@given(
    st.lists(PICKS, min_size=1, max_size=6),
    st.sampled_from([2, 5, 20, 34]),
    PASSES,
    st.booleans(),
    st.booleans(),
)
def test_loops_match_autograd(body, count, passes, joint, running_total):
    check_loop(body, count, passes, joint, running_total)


def check_loop(body, count, passes, joint, running_total, compiled=False):
    torch.manual_seed(0)
    weight = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
    own = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(count)]
    data = torch.randn(count, 3, dtype=torch.float64)

    def loss():
        state = {"weight": weight, "own": own, "data": data, "carry": weight[0]}
        state["buffer"] = torch.zeros_like(data)
        costs = []
        for i in range(count):
            values = [own[i], weight[1]]
            for line, a, b in body:
                values.append(line(values[-1 - a % 2], values[b % len(values)], i, state))
            state["carry"] = values[-1]
            costs.append(values[-1].square().sum())
        total = sum(costs) if running_total else torch.stack(costs).sum()
        return total + state["buffer"].sum()

    assert_replays(loss, [weight, *own], [data], passes=passes, joint=joint, compiled=compiled)


@settings(max_examples=15)
@given(st.lists(PICKS, min_size=2, max_size=8), st.sampled_from([2, 5, 34]), st.booleans())
def test_fused_loops_match_autograd(body, count, joint):
    check_loop(body, count, Passes(), joint, running_total=joint, compiled=True)
