"""Models to time. Each function takes a size and returns ``(model, args)``."""

import pyro
import pyro.distributions as dist
import torch


def eight_schools():
    def model(effect, error):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        spread = pyro.sample("spread", dist.HalfCauchy(5.0))
        with pyro.plate("schools", len(effect)):
            offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
            pyro.sample("effect", dist.Normal(mean + spread * offset, error), obs=effect)

    # Rubin (1981), Journal of Educational Statistics 6(4), table 1, rounded.
    effect = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
    return model, (effect, torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18]))


def logistic(rows=2000, columns=20):
    def model(x, y):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(columns), 1.0).to_event(1))
        bias = pyro.sample("bias", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", rows):
            pyro.sample("y", dist.Bernoulli(logits=x @ weights + bias), obs=y)

    x = torch.randn(rows, columns)
    return model, (x, (x[:, 0] > torch.randn(rows)).float())


def counts(rows=600, groups=40):
    """Correlated group effects under a negative binomial: indexing, solves and gamma functions."""

    def model(group, x, y):
        spreads = pyro.sample("spreads", dist.HalfNormal(torch.ones(2)).to_event(1))
        factor = spreads[:, None] * pyro.sample("correlation", dist.LKJCholesky(2, 2.0))
        dispersion = pyro.sample("dispersion", dist.Gamma(2.0, 0.5))
        with pyro.plate("groups", groups):
            lines = pyro.sample("lines", dist.MultivariateNormal(torch.zeros(2), scale_tril=factor))
        with pyro.plate("rows", rows):
            logits = lines[group, 0] + lines[group, 1] * x
            pyro.sample("y", dist.NegativeBinomial(dispersion, logits=logits), obs=y)

    y = torch.poisson(torch.full((rows,), 3.0))
    return model, (torch.randint(groups, (rows,)), torch.randn(rows), y)


def mixture(rows=1000, components=3):
    """Normal components with weights on a simplex, and the assignments summed out."""

    def model(y):
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(components)))
        with pyro.plate("components", components):
            means = pyro.sample("means", dist.Normal(0.0, 5.0))
            spreads = pyro.sample("spreads", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", rows):
            blend = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, spreads))
            pyro.sample("y", blend, obs=y)

    return model, (torch.randn(rows) + 3 * torch.randint(components, (rows,)),)


def network(rows=5000, batch=64):
    """A Bayesian classifier with one hidden layer, on minibatches."""

    def model(x, y):
        first = pyro.sample("first", dist.Normal(torch.zeros(20, 32), 0.3).to_event(2))
        second = pyro.sample("second", dist.Normal(torch.zeros(32, 5), 0.3).to_event(2))
        with pyro.plate("rows", rows, subsample_size=batch) as some:
            logits = (x[some] @ first).tanh() @ second
            pyro.sample("y", dist.Categorical(logits=logits), obs=y[some])

    x = torch.randn(rows, 20)
    return model, (x, x[:, :5].argmax(1))


def smoothing(steps=500):
    """Exponential smoothing: a recurrence on scalars, with one site for all the observations."""

    def model(y):
        share = pyro.sample("share", dist.Beta(2.0, 2.0))
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        levels = [torch.zeros(())]
        for t in range(steps - 1):
            levels.append(share * y[t] + (1 - share) * levels[-1])
        with pyro.plate("time", steps):
            pyro.sample("y", dist.Normal(torch.stack(levels), noise), obs=y)

    return model, (torch.randn(steps).cumsum(0) / 10,)


def wide(groups=1000):
    """A hierarchical model written as a loop, with two sites a group."""

    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        for g in range(groups):
            level = pyro.sample(f"level_{g}", dist.Normal(mean, spread))
            pyro.sample(f"y_{g}", dist.Normal(level, 1.0).expand([5]).to_event(1), obs=y[g])

    return model, (torch.randn(groups, 5),)


def wide_by_hand(groups=1000):
    """`wide`, vectorised with a plate."""

    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("groups", groups):
            level = pyro.sample("level", dist.Normal(mean, spread))
            pyro.sample("y", dist.Normal(level[:, None], 1.0).expand(y.shape).to_event(1), obs=y)

    return model, (torch.randn(groups, 5),)


def chain(steps=1000):
    """A state-space model in which each state is drawn given the last."""

    def model(y):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        memory = pyro.sample("memory", dist.Uniform(0.0, 1.0))
        state = torch.zeros(())
        for t in range(steps):
            state = pyro.sample(f"state_{t}", dist.Normal(memory * state, noise))
            pyro.sample(f"y_{t}", dist.Normal(state, 0.5), obs=y[t])

    return model, (torch.randn(steps).cumsum(0) / 10,)


def ragged_groups(count=500):
    return [torch.randn(1 + g * 7 % 60) for g in range(count)]


def ragged(groups=500):
    """A dict of groups of unequal size, with a plate in each, gaps, and a prior of its own."""
    data = {f"g{g}": y for g, y in enumerate(ragged_groups(groups))}

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        for g, (name, y) in enumerate(data.items()):
            level = pyro.sample(f"level_{name}", dist.Normal(mean, 1.0 + g / groups))
            if g % 10 != 3:
                with pyro.plate(f"rows_{name}", len(y)):
                    pyro.sample(f"y_{name}", dist.Normal(level, 1.0), obs=y)

    return model, ()


def mixed(regions=50):
    """Nested loops in which three families take turns, and a network is called at each site."""
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def model(x, counts):
        pyro.module("network", network)
        for r in range(regions):
            base = pyro.sample(f"base_{r}", dist.StudentT(4.0, 0.0, 1.0))
            for k in range(10):
                signal, y = base + network(x[r, k])[0], counts[r][k]
                if (r + k) % 3 == 0:
                    rate = pyro.sample(f"rate_{r}_{k}", dist.Gamma(2.0, signal.exp()))
                    pyro.sample(f"y_{r}_{k}", dist.Poisson(rate), obs=y)
                elif (r + k) % 3 == 1:
                    share = pyro.sample(f"share_{r}_{k}", dist.Beta(1 + signal.exp(), 2.0))
                    pyro.sample(f"y_{r}_{k}", dist.Binomial(9, share), obs=y)
                else:
                    level = pyro.sample(f"level_{r}_{k}", dist.Laplace(signal, 0.1 * k + 1))
                    pyro.sample(f"y_{r}_{k}", dist.Normal(level, 1.0), obs=y)

    return model, (torch.randn(regions, 10, 4), torch.randint(5, (regions, 10)).float())


def recurrent(steps=500):
    """A state that is computed from the last, with two sites hanging off each step."""

    def model(x, y):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        state = torch.zeros(())
        for t in range(steps):
            state = torch.tanh(weights[0] * state + weights[1] * x[t])
            level = pyro.sample(f"level_{t}", dist.Normal(state, 0.5))
            pyro.sample(f"y_{t}", dist.Normal(level, 1.0), obs=y[t])

    return model, (torch.randn(steps), torch.randn(steps))


def gru(steps=500):
    """Like `recurrent`, with a network for the recurrence."""
    cell, head = torch.nn.GRUCell(3, 16), torch.nn.Linear(16, 1)

    def model(x, y):
        pyro.module("cell", cell)
        pyro.module("head", head)
        state = torch.zeros(16)
        for t in range(steps):
            state = cell(x[t], state)
            level = pyro.sample(f"level_{t}", dist.Normal(head(state)[0], 0.5))
            pyro.sample(f"y_{t}", dist.Normal(level, 1.0), obs=y[t])

    return model, (torch.randn(steps, 3), torch.randn(steps))
