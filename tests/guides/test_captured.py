"""The guides' own work does not stop a step from being captured."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from tests.support.guides import close, families


@families("delta", "normal", "diagonal")
@pytest.mark.parametrize("explicit", [False, True])
def test_new_rows_and_moving_bounds_in_a_captured_step(family, explicit, sim):
    y = torch.tensor([11.0, 22.0, 33.0, 44.0], device=sim)

    def model(rows):
        with pyro.plate("rows", 4, subsample_size=2, subsample=rows) as rows:
            z = pyro.sample("z", dist.Uniform(y[rows] - 1, y[rows] + 3))
            pyro.sample("y", dist.Normal(z, 0.1), obs=y[rows])

    guide = family(model, init_loc_fn=dg.init_to_feasible)
    svi = dg.SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), dg.Trace_ELBO(), compile=True)
    for _ in range(50):
        svi.step(torch.randperm(4)[:2].to(sim) if explicit else None)
    assert svi.compiled
    close(guide.median()["z"], y, atol=0.3)
