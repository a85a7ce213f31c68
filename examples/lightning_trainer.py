"""A guide and ELBO under Lightning, with no callback to warm them up.

python -m examples.lightning_trainer [DEVICES]
"""

import sys

import lightning
import torch
from torch.utils.data import DataLoader

import pyro_devguide as dg
from examples.ddp import EPOCHS, model, simulate


class Posterior(lightning.LightningModule):
    def __init__(self, example_batch):
        super().__init__()
        # The parameters exist from here on, and move with the module to each rank's device.
        self.guide = dg.AutoNormal(model).initialize(*example_batch)
        self.elbo = dg.JitTrace_ELBO()

    def training_step(self, batch):
        return self.elbo.differentiable_loss(model, self.guide, *batch)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)]


def train(devices=1):
    lightning.seed_everything(0)
    data = simulate()
    posterior = Posterior(data[:2])
    trainer = lightning.Trainer(
        devices=devices,
        max_epochs=EPOCHS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(posterior, DataLoader(data, batch_size=250 // devices, shuffle=True))
    return posterior


if __name__ == "__main__":
    posterior = train(*map(int, sys.argv[1:]))
    if posterior.global_rank == 0:
        print("weights:", posterior.guide.quantiles([0.05, 0.5, 0.95])["weights"].T.tolist())
