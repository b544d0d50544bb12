"""``torch.cuda`` on simulated GPUs, with any build of torch.

A CUDA tensor is a CPU tensor whose storage carries an :class:`Allocation`, so that views, autograd
and modules need nothing special. Inside torch everything is on the CPU. Two modes translate:

- ``calls`` stands between the program and torch. It reads the device that a call asks for, and
  answers ``.device``, ``.data_ptr()`` and the like.
- ``ops`` sees each ATen op. It refuses mixed devices, and ``issue`` puts the op on its stream.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorConverter

from ..device import Runtime
from . import api, backward, calls, dlpack, ops, state, storage


def install(runtime: Runtime) -> None:
    """Give torch the GPUs of ``runtime``, in this thread and in those that start later."""
    state.runtime = runtime
    api.install()
    backward.install()
    dlpack.install()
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
