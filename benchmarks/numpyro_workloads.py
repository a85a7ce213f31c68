"""The workloads again, for NumPyro. Each takes the data that its Pyro twin was given."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def eight_schools(effect, error):
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    spread = numpyro.sample("spread", dist.HalfCauchy(5.0))
    with numpyro.plate("schools", len(effect)):
        offset = numpyro.sample("offset", dist.Normal(0.0, 1.0))
        numpyro.sample("effect", dist.Normal(mean + spread * offset, error), obs=effect)


def logistic(x, y):
    weights = numpyro.sample("weights", dist.Normal(jnp.zeros(x.shape[1]), 1.0).to_event(1))
    bias = numpyro.sample("bias", dist.Normal(0.0, 1.0))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights + bias), obs=y)


def wide(y):
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    for g in range(len(y)):
        level = numpyro.sample(f"level_{g}", dist.Normal(mean, spread))
        numpyro.sample(f"y_{g}", dist.Normal(level, 1.0).expand([5]).to_event(1), obs=y[g])


def chain(y):
    noise = numpyro.sample("noise", dist.LogNormal(0.0, 1.0))
    memory = numpyro.sample("memory", dist.Uniform(0.0, 1.0))
    state = 0.0
    for t in range(len(y)):
        state = numpyro.sample(f"state_{t}", dist.Normal(memory * state, noise))
        numpyro.sample(f"y_{t}", dist.Normal(state, 0.5), obs=y[t])
