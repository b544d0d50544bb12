"""The GPUs of this machine, as the driver reports them."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ..arch import Arch


@dataclass(frozen=True)
class Gpu:
    """One device. ``arch`` is the target that has all of its features, such as ``sm_90a``."""

    name: str
    arch: Arch
    multicast: bool = False

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})"


@functools.cache
def visible() -> tuple[Gpu, ...]:
    """The GPUs that this process may use: none if there is no driver."""
    try:
        from cuda.bindings import driver

        (failed,) = driver.cuInit(0)
    except (ImportError, RuntimeError):
        return ()
    if failed:
        return ()

    def describe(index: int) -> Gpu:
        _, device = driver.cuDeviceGet(index)
        major, minor, multicast = (
            driver.cuDeviceGetAttribute(
                getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device
            )[1]
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTICAST_SUPPORTED",
            )
        )
        name = driver.cuDeviceGetName(256, device)[1].partition(b"\0")[0].decode()
        return Gpu(name, Arch(10 * major + minor, "a" if major >= 9 else ""), bool(multicast))

    return tuple(map(describe, range(driver.cuDeviceGetCount()[1])))
