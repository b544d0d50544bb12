"""Give a whole process one simulated GPU, in each library that it imports."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from ... import rules
from ...arch import Arch
from ...diagnostics import SyncWarning
from ...toolchain import gpu
from .device import Device, Log

installed: Device | None = None


def install(arch: str, seed: int = 0, ignore: Sequence[str] = ()) -> Device:
    """It cannot be undone. A library that the program never imports is not loaded for it."""
    global installed
    log = Log(rules.validate(ignore, "--ignore"))
    chip = Arch.parse(arch).sm  # A GPU has all of its chip's features.
    installed = device = Device(f"sm_{chip}{'a' if chip >= 90 else ''}", seed=seed, log=log)
    gpu.visible.cache_clear()
    _log_warnings(log)

    def front_end(name: str) -> Any:
        return importlib.import_module(f"{__package__}.{name}")

    def set_up_tvm(_tvm: ModuleType) -> None:
        front_end("tvm.device").install(device)
        importlib.import_module("tirx_sync.compiler.source_lines").mark_by_default()

    _AfterImport.add(
        {
            "cuda.bindings.driver": lambda _: front_end("cuda.bindings").install(device),
            "cuda.bindings.runtime": lambda m: front_end("cuda.bindings").refuse_runtime(m),
            "torch": lambda _: front_end("torch").install(device),
            "triton": lambda _: front_end("triton.driver").install(device),
            "tvm": set_up_tvm,
        }
    )
    return device


def _log_warnings(log: Log) -> None:
    """The static checker's findings arrive as warnings."""
    show = warnings.showwarning

    def show_or_log(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if isinstance(message, SyncWarning):
            log.add(message.finding)
        else:
            show(message, *args, **kwargs)

    warnings.showwarning = show_or_log


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function with a module once that has been imported."""

    def __init__(self, hooks: dict[str, Callable[[ModuleType], None]]) -> None:
        self._hooks = hooks
        self._finding: set[str] = set()

    @classmethod
    def add(cls, hooks: dict[str, Callable[[ModuleType], None]]) -> None:
        loaded = [name for name in hooks if name in sys.modules]
        sys.meta_path.insert(0, cls(hooks))
        for name in loaded:
            hooks[name](sys.modules[name])

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> Any:
        if name not in self._hooks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                self._hooks[name](module)

            spec.loader.exec_module = execute_then_call
        return spec
