"""Triton and Gluon launches on a simulated GPU, within one block of code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import triton

from .emulation.device import Runtime
from .emulation.triton.driver import Driver


@contextlib.contextmanager
def simulate(arch: str = "sm_100a", **options: Any) -> Iterator[Driver]:
    """Run the Triton launches of a block on a simulated GPU, on NumPy arrays and without torch.

    Parameters
    ----------
    arch, **options
        As for :class:`Machine`. The launches run when the block ends, and raise what they find.

    Examples
    --------
    >>> with triton_driver.simulate("sm_90a") as gpu:
    ...     add[(4,)](gpu.place(x), gpu.place(y), gpu.place(out), BLOCK=128)
    """
    device = Runtime(arch, **options)
    config = triton.runtime.driver
    previous = config._active
    config.set_active(driver := Driver(device, ordinal=device.arch.sm))
    try:
        yield driver
        device.synchronize()
    finally:
        config.set_active(previous)
