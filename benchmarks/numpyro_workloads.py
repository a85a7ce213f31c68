"""The workloads again, for NumPyro. Each takes the data that its Pyro twin was given.

A recurrence with no site inside it is a ``scan``, as a NumPyro user would write it. Loops over
sites stay loops, which is what those workloads measure.
"""

import jax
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


def counts(group, x, y, groups=40):
    spreads = numpyro.sample("spreads", dist.HalfNormal(jnp.ones(2)).to_event(1))
    factor = spreads[:, None] * numpyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    dispersion = numpyro.sample("dispersion", dist.Gamma(2.0, 0.5))
    with numpyro.plate("groups", groups):
        lines = numpyro.sample("lines", dist.MultivariateNormal(jnp.zeros(2), scale_tril=factor))
    with numpyro.plate("rows", len(y)):
        logits = lines[group, 0] + lines[group, 1] * x
        numpyro.sample("y", dist.NegativeBinomialLogits(dispersion, logits), obs=y)


def mixture(y, components=3):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(components)))
    with numpyro.plate("components", components):
        means = numpyro.sample("means", dist.Normal(0.0, 5.0))
        spreads = numpyro.sample("spreads", dist.LogNormal(0.0, 1.0))
    with numpyro.plate("rows", len(y)):
        blend = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, spreads))
        numpyro.sample("y", blend, obs=y)


def network(x, y, batch=64):
    first = numpyro.sample("first", dist.Normal(jnp.zeros((20, 32)), 0.3).to_event(2))
    second = numpyro.sample("second", dist.Normal(jnp.zeros((32, 5)), 0.3).to_event(2))
    with numpyro.plate("rows", len(y), subsample_size=batch) as some:
        logits = jnp.tanh(x[some] @ first) @ second
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y[some])


def smoothing(y):
    share = numpyro.sample("share", dist.Beta(2.0, 2.0))
    noise = numpyro.sample("noise", dist.LogNormal(0.0, 1.0))
    _, levels = jax.lax.scan(lambda level, y: (share * y + (1 - share) * level, level), 0.0, y)
    with numpyro.plate("time", len(y)):
        numpyro.sample("y", dist.Normal(levels, noise), obs=y)


def wide(y):
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    for g in range(len(y)):
        level = numpyro.sample(f"level_{g}", dist.Normal(mean, spread))
        numpyro.sample(f"y_{g}", dist.Normal(level, 1.0).expand([5]).to_event(1), obs=y[g])


def wide_by_hand(y):
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("groups", len(y)):
        level = numpyro.sample("level", dist.Normal(mean, spread))
        numpyro.sample("y", dist.Normal(level[:, None], 1.0).expand(y.shape).to_event(1), obs=y)


def chain(y):
    noise = numpyro.sample("noise", dist.LogNormal(0.0, 1.0))
    memory = numpyro.sample("memory", dist.Uniform(0.0, 1.0))
    state = 0.0
    for t in range(len(y)):
        state = numpyro.sample(f"state_{t}", dist.Normal(memory * state, noise))
        numpyro.sample(f"y_{t}", dist.Normal(state, 0.5), obs=y[t])


def ragged(*groups):
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    for g, y in enumerate(groups):
        level = numpyro.sample(f"level_{g}", dist.Normal(mean, 1.0 + g / len(groups)))
        if g % 10 != 3:
            with numpyro.plate(f"rows_{g}", len(y)):
                numpyro.sample(f"y_{g}", dist.Normal(level, 1.0), obs=y)


def linear(name, inputs, outputs):
    def initial(shape):
        return lambda key: jax.random.uniform(key, shape, minval=-0.25, maxval=0.25)

    weight = numpyro.param(f"{name}.weight", initial((outputs, inputs)))
    bias = numpyro.param(f"{name}.bias", initial((outputs,)))
    return lambda x: weight @ x + bias


def mixed(x, counts):
    hidden, head = linear("hidden", 4, 8), linear("head", 8, 1)
    for r in range(len(x)):
        base = numpyro.sample(f"base_{r}", dist.StudentT(4.0, 0.0, 1.0))
        for k in range(10):
            signal, y = base + head(jnp.tanh(hidden(x[r, k])))[0], counts[r, k]
            if (r + k) % 3 == 0:
                rate = numpyro.sample(f"rate_{r}_{k}", dist.Gamma(2.0, jnp.exp(signal)))
                numpyro.sample(f"y_{r}_{k}", dist.Poisson(rate), obs=y)
            elif (r + k) % 3 == 1:
                share = numpyro.sample(f"share_{r}_{k}", dist.Beta(1 + jnp.exp(signal), 2.0))
                numpyro.sample(f"y_{r}_{k}", dist.Binomial(9, share), obs=y)
            else:
                level = numpyro.sample(f"level_{r}_{k}", dist.Laplace(signal, 0.1 * k + 1))
                numpyro.sample(f"y_{r}_{k}", dist.Normal(level, 1.0), obs=y)


def levels_around(centres, y):
    with numpyro.plate("time", len(y)):
        level = numpyro.sample("level", dist.Normal(centres, 0.5))
        numpyro.sample("y", dist.Normal(level, 1.0), obs=y)


def recurrent(x, y):
    weights = numpyro.sample("weights", dist.Normal(jnp.zeros(2), 1.0).to_event(1))

    def turn(state, x):
        state = jnp.tanh(weights[0] * state + weights[1] * x)
        return state, state

    levels_around(jax.lax.scan(turn, 0.0, x)[1], y)


def gru(x, y):
    given, kept, head = linear("given", 3, 48), linear("kept", 16, 48), linear("head", 16, 1)

    def turn(state, x):
        new, old = given(x).reshape(3, 16), kept(state).reshape(3, 16)
        reset, update = jax.nn.sigmoid(new[:2] + old[:2])
        state = (1 - update) * jnp.tanh(new[2] + reset * old[2]) + update * state
        return state, head(state)[0]

    levels_around(jax.lax.scan(turn, jnp.zeros(16), x)[1], y)
