"""The program that ``tirx-sync run --nproc-per-node`` starts: ``RANKS (-m | --) PROGRAM ARGS``."""

from __future__ import annotations

import functools
import importlib
import os
import runpy
import sys


def main() -> int:
    size, kind, *sys.argv[:] = sys.argv[1:]
    if kind == "-m":
        sys.path[0] = os.getcwd()
        run = functools.partial(runpy.run_module, sys.argv[0], alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        run = functools.partial(runpy.run_path, os.path.abspath(sys.argv[0]))
    importlib.import_module("torch")  # Which installs the emulation.
    from ..sim.emulation.torch.distributed.launch import torchrun

    return torchrun(int(size), functools.partial(run, run_name="__main__"))


if __name__ == "__main__":
    sys.exit(main())
