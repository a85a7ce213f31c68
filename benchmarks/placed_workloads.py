"""The workloads again, as a careful user of stock Pyro would write them for a GPU.

Each prior holds tensors that are on the device already. A default device would instead slow
every call to torch, and copy each Python number to the GPU at each step.
"""

import pyro
import pyro.distributions as dist


def eight_schools(effect, error):
    zero, one, five = effect.new_tensor([0.0, 1.0, 5.0])

    def model(effect, error):
        mean = pyro.sample("mean", dist.Normal(zero, five))
        spread = pyro.sample("spread", dist.HalfCauchy(five))
        with pyro.plate("schools", len(effect)):
            offset = pyro.sample("offset", dist.Normal(zero, one))
            pyro.sample("effect", dist.Normal(mean + spread * offset, error), obs=effect)

    return model


def logistic(x, y):
    (zero, one), zeros = x.new_tensor([0.0, 1.0]), x.new_zeros(x.shape[1])

    def model(x, y):
        weights = pyro.sample("weights", dist.Normal(zeros, one).to_event(1))
        bias = pyro.sample("bias", dist.Normal(zero, one))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=x @ weights + bias), obs=y)

    return model


def wide(y):
    zero, one, five = y.new_tensor([0.0, 1.0, 5.0])

    def model(y):
        mean = pyro.sample("mean", dist.Normal(zero, five))
        spread = pyro.sample("spread", dist.HalfNormal(one))
        for g in range(len(y)):
            level = pyro.sample(f"level_{g}", dist.Normal(mean, spread))
            pyro.sample(f"y_{g}", dist.Normal(level, one).expand([5]).to_event(1), obs=y[g])

    return model
