"""A discrete latent model: find the Gentoo penguins from flipper length, without labels.

Each penguin has a Bernoulli site that says whether it belongs to the long-flippered group.
"""

import csv
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch

import pyro_devguide as dg


def model(flipper):
    short = pyro.param("short", torch.tensor(-0.5))
    long = pyro.param("long", torch.tensor(0.5))
    spread = pyro.param("spread", torch.tensor(1.0), constraint=dist.constraints.positive)
    share = pyro.sample("share", dist.Beta(2.0, 2.0))
    with pyro.plate("penguins", len(flipper)):
        is_long = pyro.sample("is_long", dist.Bernoulli(share))
        pyro.sample("flipper", dist.Normal(short + is_long * (long - short), spread), obs=flipper)


def guide(flipper):
    counts = pyro.param("counts", torch.full([2], 10.0), constraint=dist.constraints.positive)
    pyro.sample("share", dist.Beta(counts[0], counts[1]))
    with pyro.plate("penguins", len(flipper)):
        fn = dist.Bernoulli(logits=membership_logits(flipper))
        pyro.sample("is_long", fn, infer={"estimator": "disarm"})


def membership_logits(flipper):
    slope, offset = pyro.param("line", torch.tensor([1.0, 0.0]))
    return slope * flipper + offset


def main(steps=250):
    """Fit the mixture, and return how often its groups agree with the recorded species."""
    with (Path(__file__).parent / "data" / "penguins.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["flipper_length_mm"] != "NA"]
    millimetres = torch.tensor([float(row["flipper_length_mm"]) for row in rows])
    flipper = (millimetres - millimetres.mean()) / millimetres.std()

    pyro.set_rng_seed(0)
    optim = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.1 ** (1 / steps)})
    svi = dg.SVI(model, guide, optim, dg.SurrogateELBO())
    for _ in range(steps):
        svi.step(flipper)

    is_gentoo = torch.tensor([row["species"] == "Gentoo" for row in rows])
    agreement = ((membership_logits(flipper) > 0) == is_gentoo).float().mean().item()
    print(f"The long-flippered group matches the Gentoos for {agreement:.0%} of the penguins.")
    return agreement


if __name__ == "__main__":
    main()
