"""The emulated functions of CUDA's runtime and driver. Importing a module registers its own."""

from . import (  # noqa: F401
    copies,
    devices,
    graphs,
    launches,
    loading,
    memory,
    pools,
    streams,
    tensor_maps,
)
