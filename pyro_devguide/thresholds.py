"""Every threshold behind a fit's ``reliable``, with its reason.

The promise is that no reliable fit has a mean off by 0.3 posterior sds. ``benchmarks/reliable.py``
measures it. Constants that only steer how long a fit works stay with the code that they steer.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """The limits of the checks. Shifts are in posterior sds, and densities in nats."""

    # Whether training has converged

    settled: float = 0.02
    """The typical shift between two averages of the iterates: a tenth of ``correction``."""
    settled_in_batches: float = 0.08
    """Minibatches leave more noise, and the mean then gets Newton steps on all the data."""
    settled_with_network: float = 0.3
    """A network never stops creeping, and drags along the latent values that it confounds."""

    # The guide against the posterior

    pareto_k: float = 0.7
    """Past this, importance sampling needs too many draws to be of use (Vehtari et al., 2024)."""
    equal_weights: float = 0.02
    """With no log weight this far above the median there is no tail, and k would fit rounding."""
    mild_weights: float = 3.0
    """k ignores scale, so a slight skew reads as a heavy tail. If no log weight is this far above
    the median, draws from a widened guide reach into that tail, and their k decides."""
    correction: float = 0.2
    """How far weighting may move a mean or a log sd. It leaves 0.1 for the estimate's own error."""
    impossible_share: float = 0.005
    """Of the guide's draws, those with no density. Cutting that off a normal moves it by 0.015."""

    # When a guide that passes is still worth the time of chains

    notable_correction: float = 0.06
    """The weights understate a correction, as they rest on the guide's own draws."""
    notable_k: float = 0.5
    """Past this the weights have no variance. In a non-centred model that marks a funnel."""

    # Chains

    divergence: float = 1000.0
    """The error in a trajectory's energy at which Stan and Pyro call it divergent."""
    r_hat: float = 1.01
    """With ``effective_draws``, what Vehtari et al. (2021) ask of rank-normalised figures."""
    effective_draws: int = 400
    """A mean then has a Monte Carlo error of 0.05, a sixth of the promise."""
    sd_error: float = 0.06
    """An sd's Monte Carlo error, as a share of it. A normal's is 0.035 at ``effective_draws``."""
    log_normal_sd_error: float = 0.1
    """The same for a log-normal site, whose sd settles slowly though its quantiles are sound.
    Other positive sites have no limit, as a scale often has no finite sd."""

    # When `MCMC` warns. Its length is the user's choice, so it asks less than `reliable` does

    plain_r_hat: float = 1.05
    """Past this, Stan's interfaces warn."""
    plain_effective_draws: int = 100
    """With fewer, R-hat and the effective sample size cannot themselves be trusted."""
    saturated_share: float = 0.2
    """Of the trajectories, those that reach the tree depth. A few would have ended there anyway."""

    # Modes

    mode_share: float = 0.03
    """A mode with less of the mass cannot move a mean by 0.18, however far off it lies."""
    mode_variance: float = 0.2
    """A smaller one matters too if it would add this much to a variance, or 10% to an sd."""
    negligible_mode_share: float = 1e-4
    """Unless it is too small to turn up among a fit's draws."""
    mode_coverage: float = 0.25
    """Of a mode's estimated share, the part that draws must show. The estimate is rough."""

    # Rounding

    rounding_spread: float = 0.1
    """The sd over the draws of the density's rounding error. It bounds the shift of any mean."""
    rounding_share: float = 0.003
    """Unless it is a smaller part than this of the density's own sd, as with a million values."""
    rounding_offset: float = 0.25
    """An error that all draws share leaves the posterior alone, but shows in the ELBO and in LOO,
    where differences under 4 decide little. It may also be ``rounding_offset_share`` of them."""
    rounding_offset_share: float = 1e-5
    rounding_noise: float = 1.0
    """The same spread where float64 offers no comparison. That estimate runs several times high."""
    spacing: float = 0.4
    """The gap between neighbouring numbers of the draws' dtype. Rounding moves by half of it."""
    near_one: float = 1e-12
    share_near_one: float = 0.03
    """No float64 lies within 1e-16 of 1, so a probability's mass there is lost. With this share of
    its draws within ``near_one`` of 1, that can be a twentieth, which moves a mean by 0.1."""

    # Whether a model and its data are those of a fit

    changed_density: float = 0.02
    """The change in a site's log density at a draw. Below it, no posterior moves to speak of."""


THRESHOLDS = Thresholds()
