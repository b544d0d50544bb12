"""The ``T.ptx`` intrinsics, one module per family. Kernels reach them through ``T.ptx``."""

from .. import compiler  # noqa: F401  (TVM, and with it the plugin, loads first)
