"""Lets a process fork after our batched or compiled code has started torch's threads.

GNU's OpenMP runtime keeps a pool of them. A child inherits the pool but not the threads, and waits
for them for ever. So the pool is released before each fork, and either side starts it again.
"""

import ctypes
import os
from functools import cache, partial

import torch

from pyro_devguide.capture.runtime.symbols import torch_function

_SOFT = 1  # omp_pause_soft, which keeps the runtime's settings.


@cache
def allow_forks() -> None:
    if not hasattr(os, "register_at_fork"):
        return
    if pause := torch_function("omp_pause_resource_all"):
        release = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(pause)
        os.register_at_fork(before=partial(release, _SOFT))
    else:  # Before OpenMP 5, only a child that stays on one thread is safe.
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
