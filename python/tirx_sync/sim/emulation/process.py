"""Give a whole process its simulated GPUs, in each library that it imports."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from ...toolchain import gpu
from .device import Runtime
from .ranks import Job

if TYPE_CHECKING:
    from ..._run.settings import Settings
    from ...sink import Sink

installed: Runtime | None = None


def install(settings: Settings, sink: Sink) -> Runtime:
    global installed
    installed = Runtime(
        settings.arch,
        settings.gpus,
        seed=settings.seed,
        log=sink,
        multicast=settings.multicast,
        blocking=settings.tvm_only,
        **settings.limits,
    )
    gpu.visible.cache_clear()
    return installed


def serve(client: str, settings: Settings, sink: Sink) -> None:
    """Give the installed device to a module that has been imported. It cannot be undone."""
    match client:
        case "cuda.bindings.driver" | "cuda.bindings.runtime":
            _front_end("cuda.bindings").install(installed, sys.modules[client])
        case "cutlass.base_dsl.dsl":
            _front_end("cute").install(installed, sys.modules[client])
        case "torch":
            _front_end("torch").install(installed)
            if sys.modules[client].distributed.is_available():
                _front_end("torch.distributed").install()
        case "triton":
            _front_end("triton.driver").install(installed)
            _front_end("triton.autotuning").install(sink, settings.seed, settings.max_configs)
        case "tvm":
            _front_end("tvm.device").install(installed)
            importlib.import_module("tirx_sync.compiler.source_lines").mark_by_default()


def finish(runtime: Runtime) -> None:
    """Wait for the process's work. A rank waits for its own alone."""
    if Job.running is None:
        runtime.finish()
    else:
        runtime.host.wait(
            [launch for stream in runtime.host.busy for launch in stream.work_to_await()]
        )


def _front_end(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")
