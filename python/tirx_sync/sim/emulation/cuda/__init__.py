"""CUDA's runtime and driver interfaces on the simulated GPUs.

``api/`` defines each function once. ``bindings`` gives them to ``cuda.bindings``, ``libraries`` to
native code, and ``program`` runs a CUDA C++ program on them, which ``nvcc`` has built.
"""

# Importing it installs `bindings`, which must not find this package's modules half imported.
import cuda.bindings.runtime  # noqa: F401
