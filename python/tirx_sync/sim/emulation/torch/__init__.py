"""``torch.cuda`` on simulated GPUs, with any build of torch.

A CUDA tensor is a CPU tensor whose storage carries an :class:`Allocation`, so that views, autograd
and modules need nothing special. Inside torch everything is on the CPU. Two modes translate:

- ``calls`` stands between the program and torch. It reads the device that a call asks for, and
  answers ``.device``, ``.data_ptr()`` and the like.
- ``ops`` sees each ATen op. It refuses mixed devices, and ``issue`` puts the op on its stream.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

import torch
import wrapt
from torch._subclasses.fake_tensor import FakeTensorConverter

from ...core.reach import module_of, stack_of
from ..device import Runtime
from . import api, backward, calls, dlpack, ops, peers, state, storage

_FORMULAS = "torch._decomp.decompositions_for_jvp"


def install(runtime: Runtime) -> None:
    """Give torch the GPUs of ``runtime``, in this thread and in those that start later."""
    state.runtime = runtime
    api.install()
    backward.install()
    dlpack.install()
    peers.install()
    storage.install()
    calls.install()
    calls.Mode().__enter__()
    ops.Mode().__enter__()
    # Modes belong to a thread.
    start_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_under_modes(thread: Any) -> None:
        with calls.Mode(), ops.Mode():
            start_thread(thread)

    threading.Thread._bootstrap_inner = start_under_modes  # type: ignore[attr-defined]
    _keep_compilers_out()


def _keep_compilers_out() -> None:
    """Compiled or traced code would take CUDA tensors for what they are underneath."""
    make_fake = FakeTensorConverter.from_real_tensor

    def refuse_cuda(converter: Any, mode: Any, t: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if storage.allocation_of(t) is not None:
            raise state.refusal("tracing a CUDA tensor, as opcheck and torch.export do,")
        return make_fake(converter, mode, t, *args, **kwargs)

    def run_eagerly(model: Any = None, **_options: Any) -> Any:
        state.note("torch.compile is not emulated; the function runs eagerly")
        return (lambda function: function) if model is None else model

    FakeTensorConverter.from_real_tensor = refuse_cuda
    torch.compile = run_eagerly
    torch.jit._state.disable()
    wrapt.wrap_function_wrapper(torch.jit, "script", _script_torchs_own)


def _script_torchs_own(script: Any, _module: object, args: Any, kwargs: Any) -> Any:
    """Forward-mode autograd needs its formulas as TorchScript, whose ops still reach the modes."""
    if torch.jit._state._enabled or _FORMULAS not in map(module_of, stack_of(sys._getframe())):
        return script(*args, **kwargs)
    torch.jit._state.enable()
    try:
        return script(*args, **kwargs)
    finally:
        torch.jit._state.disable()
