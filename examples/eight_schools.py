"""Rubin's eight schools: noisy estimates of one kind of effect, partly pooled."""

import pyro
import pyro.distributions as dist


def model(y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        # Sampling the effects in units of tau avoids a funnel that no Gaussian can follow.
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        effect = pyro.deterministic("effect", mu + tau * offset, event_dim=0)
        pyro.sample("y", dist.Normal(effect, sigma), obs=y)
