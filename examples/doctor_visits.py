"""Overdispersed counts of visits to a doctor, whose mean comes from a small network."""

import pyro
import pyro.distributions as dist
from pyro.nn import PyroModule
from torch import nn


class Visits(PyroModule):
    """The network's weights are point estimates; the other two numbers get a posterior."""

    def __init__(self, features, hidden=16):
        super().__init__()
        self.network = nn.Sequential(
            nn.Linear(features, hidden), nn.Tanh(), nn.Linear(hidden, 1, bias=False)
        )

    def forward(self, x, visits):
        baseline = pyro.sample("baseline", dist.Normal(0.0, 2.0))
        shape = pyro.sample("shape", dist.LogNormal(0.0, 1.0))
        with pyro.plate("people", len(visits)) as rows:
            log_mean = baseline + self.network(x[rows].log1p()).squeeze(-1)
            counts = dist.NegativeBinomial(shape, logits=log_mean - shape.log())
            pyro.sample("visits", counts, obs=visits[rows])
