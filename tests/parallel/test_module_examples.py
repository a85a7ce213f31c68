"""The examples in which a guide and ELBO are an ordinary module, against the exact posterior."""

import json
import os
import subprocess
import sys

import pytest
import torch

from examples import ddp
from tests.support.project import ROOT
from tests.support.ranks import ENVIRONMENT, PATIENCE, free_port, torchrun


def assert_near_posterior(quantiles):
    x, y, _ = ddp.simulate().tensors
    covariance = torch.linalg.inv(torch.eye(2) + x.T @ x / 9)
    mean, sd = covariance @ x.T @ y / 9, covariance.diagonal().sqrt()
    low, median, high = torch.tensor(quantiles).T
    assert ((median - mean).abs() < 0.3 * sd).all()
    assert (((high - low) / (2 * 1.645 * sd)).log().abs() < 0.2).all()


def train_under_ddp():
    return ddp.train().quantiles([0.05, 0.5, 0.95])["weights"].T.tolist()


def printed_by(command):
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.partition("weights:")[2].splitlines()[0])


@pytest.mark.slow
def test_ddp(ranks):
    first, second = ranks(train_under_ddp)
    assert first == second
    assert_near_posterior(first)


@pytest.mark.slow
def test_ddp_from_torchrun():
    assert_near_posterior(printed_by(torchrun("examples/ddp.py")))


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["1", "2"])
def test_lightning(devices):
    assert_near_posterior(printed_by([sys.executable, "-m", "examples.lightning_trainer", devices]))
