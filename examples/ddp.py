"""A guide and ELBO as an ordinary module under ``DistributedDataParallel``.

torchrun --nproc-per-node 2 examples/ddp.py
"""

import pyro
import pyro.distributions as dist
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pyro_devguide as dg

ROWS, EPOCHS = 1000, 120


def model(x, y, rows):
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    # Each rank scales its batch up to all the rows, so DDP's mean counts the prior once.
    with pyro.plate("rows", ROWS, subsample=rows):
        pyro.sample("y", dist.Normal(x @ weights, 3.0), obs=y)


def simulate():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(ROWS, 2, generator=generator)
    y = x @ torch.tensor([1.0, -0.5]) + 3.0 * torch.randn(ROWS, generator=generator)
    return TensorDataset(x, y, torch.arange(ROWS))


def train():
    device = torch.device("cpu")
    if torch.cuda.device_count() >= torch.distributed.get_world_size():
        device = torch.device("cuda", torch.distributed.get_node_local_rank(0))
    pyro.set_rng_seed(torch.distributed.get_rank())
    data = simulate()
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=125, sampler=sampler)

    # initialize() creates the parameters, so DDP and the optimiser see them before any step.
    guide = dg.AutoNormal(model).initialize(*(part.to(device) for part in data[:2]))
    loss = DistributedDataParallel(dg.JitTrace_ELBO()(model, guide))
    optimizer = torch.optim.Adam(loss.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss(*(part.to(device) for part in batch)).backward()
            optimizer.step()
        schedule.step()
    return guide


if __name__ == "__main__":
    torch.distributed.init_process_group()
    guide = train()
    if torch.distributed.get_rank() == 0:
        print("weights:", guide.quantiles([0.05, 0.5, 0.95])["weights"].T.tolist())
    torch.distributed.destroy_process_group()
