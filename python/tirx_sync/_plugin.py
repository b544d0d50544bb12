"""The entry point that ``import tvm`` calls."""

from __future__ import annotations

import functools
import os
import warnings
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tvm import tirx

    from .compiler.barrier_ids import Written
    from .compiler.options import CheckMode

_SUPPORTED_TVM = "0.27"


def autoload() -> None:
    """Load the plugin unless it is switched off. Nothing here may break ``import tvm``."""
    import tvm

    if os.environ.get("TIRX_SYNC_AUTOLOAD") == "0" or getattr(tvm, "_RUNTIME_ONLY", False):
        return
    try:
        load()
    except ImportError as error:
        warnings.warn(str(error), stacklevel=2)


def is_supported(tvm: ModuleType) -> bool:
    """Another package, such as tilelang, may bring a module named ``tvm`` of its own."""
    return getattr(tvm, "__version__", "").split(".")[:2] == _SUPPORTED_TVM.split(".")


def load() -> None:
    """Add the intrinsics to ``T.ptx`` and their passes to the ``"tirx"`` pipeline.

    ``import tvm`` does this by itself unless ``TIRX_SYNC_AUTOLOAD=0``. Calling it again is
    harmless.

    Raises
    ------
    ImportError
        If the installed TVM is not a supported version.
    """
    import tvm

    if not is_supported(tvm):
        raise ImportError(
            f"tirx-sync is not loaded: it needs apache-tvm {_SUPPORTED_TVM}, and this is "
            f"{tvm.__version__}. Run: pip install 'apache-tvm=={_SUPPORTED_TVM}.*'"
        )
    _install()


def _check(func: tirx.PrimFunc, mode: CheckMode) -> None:
    from .checker import enforce  # Only programs that compile a kernel pay for importing it.

    enforce(func, mode)


def _written_barrier_ids(func: tirx.PrimFunc) -> Written:
    from .checker.barriers import written_ids

    return written_ids(func)


@functools.cache
def _install() -> None:
    from .compiler import assembly, barrier_ids, layouts, overlay, pipeline, wheels
    from .intrinsics import (  # noqa: F401  (importing a family registers it)
        barrier,
        bulk,
        cp_async,
        descriptors,
        kernel,
        launch_control,
        loads,
        matrix_moves,
        mbarrier,
        mma,
        multimem,
        red,
        renamed,
        semaphore,
        stores,
        tcgen05,
        tma,
        wgmma,
    )

    barrier_ids.find_written = _written_barrier_ids
    overlay.install()
    layouts.install()
    pipeline.install(_check)
    wheels.install()
    assembly.install()
