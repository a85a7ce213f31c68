"""Guides whose pickles name release 0.1's inner modules. ``python more_guides.py`` wrote them."""

import json
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch

import pyro_devguide as dg

FOLDER = Path(__file__).parent / "guides"
Y = torch.linspace(1, 3, 12, dtype=torch.float64)


def model(y):
    top = pyro.sample("top", dist.Gamma(2.0, 1.0))
    floor = pyro.sample("floor", dist.Uniform(0.0, top))
    pyro.sample("spread", dist.Wishart(torch.tensor(4.0), torch.eye(2)))
    with pyro.plate("rows", len(y), subsample_size=4) as rows:
        level = pyro.sample("level", dist.Normal(floor, 1.0))
        pyro.sample("y", dist.Normal(level, 1.0), obs=y[rows])


def listed(model):
    guide = dg.AutoGuideList(model)
    guide.append(dg.AutoDelta(pyro.poutine.block(model, expose=["top"])))
    guide.append(dg.AutoNormal(pyro.poutine.block(model, hide=["top"])))
    return guide


GUIDES = {"normal": dg.AutoNormal, "joint": dg.AutoDiagonalNormal, "list": listed}


def store():
    medians = {}
    for name, make in GUIDES.items():
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        guide = make(model)
        # Pyro's own ELBO, under which a guide also notes where the model wants its draws.
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), pyro.infer.Trace_ELBO())
        for _ in range(20):
            svi.step(Y)
        torch.save(guide, FOLDER / f"{name}.pt")
        medians[name] = {site: value.tolist() for site, value in guide.median(Y).items()}
    (FOLDER / "medians.json").write_text(json.dumps(medians))


if __name__ == "__main__":
    import more_guides  # So that pickles name this module, not __main__.

    more_guides.store()
