"""The emulated functions of CUDA's runtime and driver. Importing a module registers its own."""

from . import devices, graphs, launches, loading, memory, streams, tensor_maps  # noqa: F401
