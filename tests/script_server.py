"""What the server of `scripts.py` imports once."""

import gc
import os

import dask.array  # noqa: F401
import distributed  # noqa: F401
import netCDF4  # noqa: F401
import rioxarray  # noqa: F401
import tifffile  # noqa: F401
import torch  # noqa: F401
from numba.core.registry import cpu_target

import tilewise
import tilewise.cli
from tilewise.runtime import forks

for name in tilewise.__all__:
    getattr(tilewise, name)
cpu_target.target_context.refresh()
gc.freeze()


def as_good_as_new(server=os.getpid()):  # noqa: B008
    """The server has started no thread and opened no file, so its children need none of the care after a fork."""
    forks._forked = os.getppid() != server


os.register_at_fork(after_in_child=as_good_as_new)
