"""``torch.distributed`` on simulated GPUs: its backends, its symmetric memory and its launchers."""

from __future__ import annotations

import importlib

import torch.distributed as dist
import wrapt

from . import group, launch, reducer, sharing


def install() -> None:
    dist.Reducer = reducer.Reducer
    group.install()
    launch.install()
    sharing.install()
    wrapt.register_post_import_hook(
        lambda module: importlib.import_module(f"{__name__}.symmetric").install(module),
        "torch.distributed._symmetric_memory",
    )
