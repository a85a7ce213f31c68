"""The check between back ends lets rounding pass, and nothing else."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from pyro_devguide.capture.agreement import agree
from pyro_devguide.capture.function import WrongResult
from pyro_devguide.capture.loops import pointwise

EPS = torch.finfo(torch.float32).eps


def test_only_an_entry_whose_terms_cancel_gets_more_room():
    large = 1e4 * torch.rand(1000)

    def compute():
        return [torch.stack([large.sum() - large.flip(0).sum(), large[0].sin() / 100])]

    def passes(error):
        return agree([compute()[0] + torch.tensor(error)], compute(), EPS, None, lambda: compute)

    assert passes([2.0, 0.0]) and not passes([200.0, 0.0]) and not passes([0.0, 0.005])
    assert not passes([torch.nan, 0.0])


def counts(y):
    level = pyro.sample("level", dist.Normal(0.0, 20.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson(level.exp()), obs=y)


@pytest.mark.filterwarnings("ignore::pyro_devguide.FitWarning")
def test_counts_keep_their_native_code_unless_a_kernel_is_wrong(monkeypatch):
    y = torch.poisson(torch.full((1000,), 100.0))
    assert dg.fit(counts, y, steps=10).backend == "native"
    monkeypatch.setitem(pointwise._REAL, "exp", lambda self: 1.0001 * pointwise.exp(self))
    with pytest.raises(WrongResult):
        dg.fit(counts, y, steps=10)
