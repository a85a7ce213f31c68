import pyro
import pyro.distributions as dist
import torch

from pyro_devguide.model.kinds import LATENT
from pyro_devguide.model.survey import Survey


def test_one_run_shows_every_kind_of_site_plate_and_parameter():
    def model(y, some):
        weight = pyro.param("weight", torch.ones(2))
        shares = pyro.sample("shares", dist.Dirichlet(weight))
        pyro.sample("count", dist.Poisson(1.0))
        with pyro.plate("rows", len(y), subsample_size=4) as rows:
            side = pyro.sample("side", dist.Categorical(shares), infer={"enumerate": "parallel"})
            pyro.sample(
                "y", dist.Normal(pyro.deterministic("mean", 2.0 * side, 0), 1.0), obs=y[rows]
            )
        with pyro.plate("chosen", 7, subsample=some):
            pyro.factor("penalty", -shares[0])

    survey = Survey.of(model, (torch.zeros(10), torch.tensor([1, 5])), {})
    assert {name: site.kind for name, site in survey.sites.items()} == {
        "shares": "continuous",
        "count": "discrete",
        "side": "enumerated",
        "mean": "deterministic",
        "y": "observed",
        "penalty": "factor",
    }
    assert survey.parameters["weight"].shape == (2,) and survey.size(*LATENT) == 7
    assert survey.plate_sizes == {"rows": 10, "chosen": 7} and survey.given_indices == {"chosen"}
    assert list(survey.subsampled()) == ["rows", "chosen"] and survey.sites["y"].scaled
