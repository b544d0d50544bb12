"""TVM's build, stopped at CUDA source whether or not the machine has a GPU."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from collections.abc import Iterator

import tvm

from . import source_lines

_FORCE_FALLBACK = "TVM_COMPILE_FORCE_FALLBACK"
switch_lock = threading.RLock()
"""Held while the switch is on, and by a build that must not see another thread's switch."""

Kernels = tuple[tvm.IRModule, tvm.target.Target]
_recorded: contextvars.ContextVar[list[Kernels]] = contextvars.ContextVar("tirx_sync.kernels")


@contextlib.contextmanager
def source_only() -> Iterator[None]:
    """Keep TVM from compiling for the GPU that is present. It has only this switch."""
    with switch_lock:
        previous = os.environ.get(_FORCE_FALLBACK)
        os.environ[_FORCE_FALLBACK] = "1"
        try:
            yield
        finally:
            if previous is None:
                del os.environ[_FORCE_FALLBACK]
            else:
                os.environ[_FORCE_FALLBACK] = previous


def wants_source_only() -> bool:
    return os.environ.get(_FORCE_FALLBACK) == "1"


@contextlib.contextmanager
def recording() -> Iterator[list[Kernels]]:
    """Collects the lowered kernels from which :func:`build` generates source."""
    token = _recorded.set([])
    try:
        yield _recorded.get()
    finally:
        _recorded.reset(token)


def record(mod: tvm.IRModule, target: tvm.target.Target) -> None:
    _recorded.get([]).append((mod, target))


def build(
    func: tvm.tirx.PrimFunc | tvm.IRModule, arch: str, *, line_info: bool = False
) -> tuple[tvm.runtime.Module, str]:
    """The host module of ``func``, and the CUDA source of its kernels.

    With ``line_info``, comments in the source give the user's line for each statement.
    """
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    with target, source_only(), source_lines.marked(line_info):
        host = tvm.tirx.build(func, target, pipeline="tirx")
    sources = [module.inspect_source() for module in host.imports if module.kind == "cuda"]
    if len(sources) != 1:
        raise ValueError(
            f"func must have kernels for exactly one CUDA target, got {len(sources)}; "
            "a kernel starts with T.device_entry()"
        )
    if line_info:
        source_lines.refuse_non_ascii_names(func, sources[0])
    return host, sources[0]
