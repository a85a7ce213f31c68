"""Two real processes in one group on loopback, which run the functions that tests send them."""

import multiprocessing
import os
import pickle
import socket
import sys
import traceback
import warnings
from datetime import timedelta

import pyro
import pytest
import torch
import torch.distributed

from tests.support import simdevice

PATIENCE = 120  # Seconds.
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CC": "no-such-compiler",  # Replayed steps spare each test its compiles.
}


def rank():
    return torch.distributed.get_rank()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*words):
    """The command that starts two ranks on loopback."""
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *words]


class Ranks:
    """Starts the processes on first use, and again after a failure has left them out of step."""

    def __init__(self, folders):
        self.folders, self.processes, self.pipes = folders, [], []

    def __call__(self, function, *args, **kwargs):
        """Each rank's ``function(*args, **kwargs)``."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        answers = [
            pickle.loads(pipe.recv_bytes()) if pipe.poll(PATIENCE) else (None, "no answer")
            for pipe in self.pipes
        ]
        if faults := [f"Rank {r}: {fault}" for r, (_, fault) in enumerate(answers) if fault]:
            self.close()
            pytest.fail("\n".join(faults), pytrace=False)
        return [result for result, _ in answers]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def _start(self):
        context, store = (
            multiprocessing.get_context("spawn"),
            self.folders.mktemp("ranks") / "store",
        )
        for index in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(index, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)


def _serve(index, store, pipe):
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    if not torch.cuda.is_available():
        simdevice.install()
    torch.distributed.init_process_group(
        "gloo", store.as_uri(), timedelta(seconds=PATIENCE / 2), world_size=2, rank=index
    )
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch")
    while True:
        function, args, kwargs = pipe.recv()
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        try:
            # The pipe's own pickler would put tensors in shared memory.
            pipe.send_bytes(pickle.dumps((function(*args, **kwargs), None)))
        except BaseException:
            pipe.send_bytes(pickle.dumps((None, traceback.format_exc())))
            return  # So the other rank does not wait for this one.
