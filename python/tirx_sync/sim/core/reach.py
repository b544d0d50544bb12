"""The objects that a thread's code can get hold of, and which code is the program's own."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import sysconfig
import traceback
import weakref
from collections.abc import Iterator, Mapping
from types import (
    AsyncGeneratorType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    ModuleType,
)
from typing import Any

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_FOLDERS = frozenset(("site-packages", "dist-packages"))
# These count as installed packages even when they run from a checkout.
_GPU_LIBRARIES = frozenset(("cutlass", "tirx_sync", "torch", "triton", "tvm", "tvm_ffi"))
_IMPORT_STATE = ("__builtins__", "__loader__", "__spec__")
_FRAME_OF = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
# Code that names one of these may look up any of its module's globals, or any module.
_ANY_GLOBAL = frozenset(("eval", "exec", "globals"))
_ANY_MODULE = frozenset(("__import__", "import_module"))
# Their tables of threads would lead from every thread to every other.
THREAD_MODULES = ("threading", "concurrent.futures")


def is_programs_own(names: Mapping[str, Any]) -> bool:
    """Whether the module with these globals is Python code that is not an installed package."""
    if (name := names.get("__name__") or "") in ("__main__", "__mp_main__"):
        return True
    if name.partition(".")[0] in _GPU_LIBRARIES:
        return False
    if (file := names.get("__file__")) is None:  # A namespace package has only folders.
        file = next(iter(names.get("__path__", ())), None)
    elif not str(file).endswith(".py"):
        return False
    return (
        isinstance(file, str)
        and not file.startswith(_STANDARD_LIBRARY)
        and _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep))
    )


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_standard(frame: FrameType) -> bool:
    """Whether it runs code of the standard library, which generates some with no module."""
    if "__name__" not in frame.f_globals:
        return True
    in_list = module_of(frame).partition(".")[0] in sys.stdlib_module_names
    return in_list and frame.f_code.co_filename.startswith((_STANDARD_LIBRARY, "<frozen"))


def stack_of(frame: FrameType) -> list[FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)]


def calling_package() -> str | None:
    """The package whose code has called into this one, on the calling thread."""
    frames = (frame for frame in stack_of(sys._getframe()) if not is_standard(frame))
    packages = (module_of(frame).partition(".")[0] for frame in frames)
    return next((each for each in packages if each not in _GPU_LIBRARIES), None)


class Reach:
    """All that references lead to from some frames' locals, and from the globals that code names.

    It enters the program's own modules and classes, those of ``package``, and no others.

    Attributes
    ----------
    objects
        By their ids.
    has_own_code
        Whether any of the program's own functions is among them.
    names_package
        Whether such a function names an installed package, or one of its functions or classes.
    """

    def __init__(self, frames: list[FrameType], package: str | None = None) -> None:
        self._package = package
        self.objects: dict[int, object] = {}
        self.has_own_code = self.names_package = False
        pending = [value for frame in frames for value in self._in_frame(frame)]
        while pending:
            if id(value := pending.pop()) not in self.objects:
                self.objects[id(value)] = value
                pending += self._referents(value)

    @property
    def has_gpu_object(self) -> bool:
        """Whether it holds an instance of a GPU library's class, such as a tensor."""
        return any(_package(kind) in _GPU_LIBRARIES for kind in {*map(type, self.objects.values())})

    def _in_frame(self, frame: FrameType) -> list[Any]:
        return [*frame.f_locals.values(), *self._globals(frame.f_code, frame.f_globals)]

    def _referents(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is FunctionType:
            if _home(value).startswith(THREAD_MODULES):  # Each thread holds the exception hooks.
                return []
            held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            return held + self._globals(value.__code__, value.__globals__)
        if issubclass(kind, ModuleType | type):
            if not (_is_own(value) or _package(value) == self._package):
                return []
            names = [each for name, each in vars(value).copy().items() if name not in _IMPORT_STATE]
            return [*names, *(value.__bases__ if issubclass(kind, type) else ())]
        if kind in _FRAME_OF and (frame := getattr(value, _FRAME_OF[kind])):
            return self._in_frame(frame) + gc.get_referents(value)
        if issubclass(kind, weakref.ref):
            return [weakref.ref.__call__(value), *gc.get_referents(value)]
        if kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError, AttributeError):
                return [value.__repr__.__self__]
        return [] if kind is FrameType else gc.get_referents(value)

    def _globals(self, code: CodeType, names: dict[str, Any]) -> list[Any]:
        if (names.get("__name__") or "").startswith(THREAD_MODULES):
            return []
        used = set(_names_in(code))
        found = [names[name] for name in used if name in names]
        if is_programs_own(names):
            found += _looked_up(used, names)
            self.has_own_code = True
            self.names_package |= any(map(_is_installed, found))
        return found


def _looked_up(used: set[str], names: dict[str, Any]) -> list[Any]:
    """What a function that has these names may import for itself, or find by a string."""
    parts = (names.get("__package__") or "").split(".")
    packages = ["", *(".".join(parts[: depth + 1]) + "." for depth in range(len(parts)))]
    imported = (package + name for package in packages for name in used - names.keys())
    found = [sys.modules[name] for name in imported if name in sys.modules]
    if used & _ANY_MODULE or used >= {"sys", "modules"}:
        found += [
            each
            for each in list(sys.modules.values())
            if type(each) is ModuleType and _is_own(each)
        ]
    if used & _ANY_GLOBAL:
        found += [value for name, value in names.copy().items() if name not in _IMPORT_STATE]
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _home(value: Any) -> str:
    """The name of a module, or of the module that defines a class or a function."""
    is_module = issubclass(type(value), ModuleType)
    return str(vars(value).get("__name__") if is_module else getattr(value, "__module__", ""))


def _package(value: Any) -> str:
    return _home(value).partition(".")[0]


def _is_own(value: Any) -> bool:
    module = value if issubclass(type(value), ModuleType) else sys.modules.get(_home(value))
    return type(module) is ModuleType and is_programs_own(vars(module))


def _is_installed(value: Any) -> bool:
    if not (callable(value) or issubclass(type(value), ModuleType)):
        return False
    package = _package(value)
    return package in sys.modules and package not in sys.stdlib_module_names and not _is_own(value)
