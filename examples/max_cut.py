"""A cost graph that is not an ELBO: search for the largest cut of the Petersen graph.

Each vertex tosses a coin for its side, and each edge that is left uncut costs 1. That cost has no
derivative, so the coins learn by the score function, each from its own three edges alone.
"""

import pyro
import pyro.distributions as dist
import torch

import pyro_devguide as dg

EDGES = [
    edge for i in range(5) for edge in [(i, (i + 1) % 5), (i, i + 5), (i + 5, (i + 2) % 5 + 5)]
]


def program(logits):
    side = [pyro.sample(f"side_{v}", dist.Bernoulli(logits=x)) for v, x in enumerate(logits)]
    for a, b in EDGES:
        dg.add_cost(f"uncut_{a}_{b}", side[a] == side[b])


def main(steps=100):
    """Return the size of the cut found. The largest has 12 of the 15 edges."""
    pyro.set_rng_seed(0)
    logits = torch.zeros(10, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.1)
    estimator = dg.SurrogateELBO(64, vectorize_particles=True, baseline="leave_one_out")
    for _ in range(steps):
        optimizer.zero_grad()
        estimator.surrogate_loss(program, logits).backward()
        optimizer.step()

    side = (logits > 0).tolist()
    cut = sum(side[a] != side[b] for a, b in EDGES)
    print(f"Vertices {[v for v in range(10) if side[v]]} cut {cut} of {len(EDGES)} edges.")
    return cut


if __name__ == "__main__":
    main()
