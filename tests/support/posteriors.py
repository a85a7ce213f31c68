"""Models whose posteriors are known in closed form, for the tests of ``fit``."""

import warnings

import pyro
import pyro.distributions as dist
import torch

import pyro_devguide as dg


def regression(x, y):
    weights = pyro.sample("weights", dist.Normal(0.0, 1000.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(x @ weights, 0.5), obs=y)


def regression_data(rows=60, scales=(1.0, 1.0), offset=0.0, dtype=torch.float64):
    """An intercept and one column for each scale; ``offset`` makes them collinear."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(rows, len(scales) + 1, generator=generator, dtype=torch.float64)
    scales = torch.tensor(scales, dtype=torch.float64)
    x = torch.cat([torch.ones(rows, 1), (noise[:, 1:] + offset) * scales], 1)
    y = 2 + x[:, 1:] @ (1 / scales) + 0.5 * noise[:, 0]
    return x.to(dtype), y.to(dtype)


def regression_posterior(x, y):
    x, y = x.cpu().double(), y.cpu().double()
    covariance = (x.T @ x / 0.25 + torch.eye(x.shape[1]) / 1e6).inverse()
    return dist.MultivariateNormal(covariance @ x.T @ y / 0.25, (covariance + covariance.T) / 2)


def local_means(y):
    """Each row's mean has the posterior Normal(0.8 y, sqrt(0.2))."""
    with pyro.plate("rows", len(y)):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean, 0.5), obs=y)


def random_walk(y, drift=0.2, noise=0.5):
    level = 0.0
    for t, observed in enumerate(y):
        level = pyro.sample(f"x_{t}", dist.Normal(level, drift))
        pyro.sample(f"y_{t}", dist.Normal(level, noise), obs=observed)


def kalman_smoother(y, drift=0.2, noise=0.5):
    """The means and sds of ``random_walk``'s levels, by Rauch, Tung and Striebel's recursion."""
    means, variances, mean, variance = [], [], 0.0, 0.0
    for observed in y.tolist():
        variance += drift**2
        gain = variance / (variance + noise**2)
        mean, variance = mean + gain * (observed - mean), (1 - gain) * variance
        means.append(mean)
        variances.append(variance)
    for t in reversed(range(len(y) - 1)):
        predicted = variances[t] + drift**2
        gain = variances[t] / predicted
        means[t] += gain * (means[t + 1] - means[t])
        variances[t] += gain**2 * (variances[t + 1] - predicted)
    return torch.tensor(means), torch.tensor(variances).sqrt()


def errors(draws, mean, sd):
    """The largest error of a mean, in sds, and the largest absolute log ratio of sds."""
    draws = draws.cpu().double()
    shift, stretch = (draws.mean(0) - mean) / sd, (draws.std(0) / sd).log()
    return float(shift.abs().max()), float(stretch.abs().max())


def regression_errors(result, x, y):
    exact = regression_posterior(x, y)
    return errors(result.draws(20_000)["weights"], exact.mean, exact.stddev)


def quietly(call, *args, **kwargs):
    """Call a function whose ``FitWarning`` is beside the test's point."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.FitWarning)
        return call(*args, **kwargs)


def quiet_fit(*args, **kwargs):
    return quietly(dg.fit, *args, **kwargs)


SCHOOLS = torch.tensor([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])


def schools(y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        effect = pyro.sample("effect", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(effect, sigma), obs=y)


def grid_moments(log_density, values):
    """The mean and sd of ``values``, whose first dimension runs over an even grid."""
    weights = log_density.softmax(0)
    mean = weights @ values
    return mean, (weights @ (values - mean) ** 2).sqrt()


def schools_posterior():
    """The mean and sd of ``tau``, and the log evidence, with all else integrated out."""
    (y, sigma), tau = SCHOOLS.double(), torch.arange(0.01, 200, 0.02).double()
    marginal = dist.MultivariateNormal(0 * y, 25 + (sigma**2 + tau[:, None] ** 2).diag_embed())
    log_joint = marginal.log_prob(y) + dist.HalfCauchy(5.0).log_prob(tau)
    return *grid_moments(log_joint, tau), float((0.02 * log_joint.exp()).sum().log())


def exact_fit(model, *args, **options):
    """For a Gaussian posterior, which the search for a start has already found."""
    return quiet_fit(model, *args, steps=0, **options)


def close(found, wanted, tolerance):
    wanted = torch.as_tensor(wanted, dtype=torch.float64)
    torch.testing.assert_close(
        torch.as_tensor(found).cpu().double(), wanted, atol=tolerance, rtol=0
    )
