"""Import a Python file by its path, as a member of its package if it has one."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any


class UsageError(Exception):
    """The command line names something that is not there, or is not Python."""


def split(spec: str) -> tuple[str, str]:
    """The file and the name of ``FILE.py[:KERNEL]``. Either may hold a colon."""
    colons = [index for index, character in enumerate(spec) if character == ":"]
    if os.path.exists(spec) or not colons:
        return spec, ""
    at = next((index for index in colons if os.path.isfile(spec[:index])), colons[-1])
    return spec[:at], spec[at + 1 :]


class SourceFile:
    """``names`` holds what the file has defined, even if :meth:`run` raises."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._path = Path(file).resolve()
        self.names: dict[str, Any] = {}
        self.tree = ast.Module([], [])

    def run(self) -> None:
        """Run the file's top level, with its neighbours and its package importable."""
        self.tree = self._parse()
        path, tree = self._path, self.tree
        root = _import_root(path, tree)
        sys.path.insert(0, str(root))
        sys.path += [str(path.parent), os.getcwd()]
        parts = list(path.relative_to(root).parts[:-1])
        if path.name != "__init__.py" or not parts:
            parts.append(path.stem)
        parts = [part.replace(".", "_") for part in parts]
        top = root / path.relative_to(root).parts[0]
        while parts[0] in sys.modules and not _came_from(sys.modules[parts[0]], top):
            parts[0] += "_"

        arguments, sys.argv = sys.argv, [self._file]  # Ours would upset the file's own parser.
        try:
            if len(parts) > 1:
                if parts[0] not in sys.modules:
                    _import_package(parts[0], top)
                importlib.import_module(".".join(parts[:-1]))
            self._execute(".".join(parts), tree)
        finally:
            sys.argv = arguments

    def _parse(self) -> ast.Module:
        try:
            return ast.parse(importlib.util.decode_source(self._path.read_bytes()), str(self._path))
        except FileNotFoundError:
            raise UsageError(f"no such file: {self._file}") from None
        except OSError as error:
            raise UsageError(f"cannot read {self._file}: {error.strerror}") from None
        except (SyntaxError, ValueError) as error:
            hint = (
                "; save it as UTF-8" if self._path.suffix == ".py" and not self._is_text() else ""
            )
            raise UsageError(f"{self._file} is not valid Python: {error}{hint}") from None

    def _is_text(self) -> bool:
        return not {"\0", "\ufffd"} & set(self._path.read_text("utf-8", errors="replace"))

    def _execute(self, name: str, tree: ast.Module) -> None:
        if name in sys.modules and "." in name and _came_from(sys.modules[name], self._path):
            self.names = vars(sys.modules[name])  # Its package has imported it.
            return
        module = _new_module(name, self._path)  # TVMScript reads source through the module.
        self.names = vars(module)
        exec(compile(tree, self._path, "exec", dont_inherit=True), self.names)


def _import_root(path: Path, tree: ast.Module) -> Path:
    """The folder above the outermost package. A relative import shows one with no ``__init__``."""
    levels = (node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    depth = max(levels, default=0)
    for index, folder in enumerate(path.parents):
        if index >= depth and not (folder / "__init__.py").is_file():
            break
    return folder


def _came_from(module: ModuleType, path: Path) -> bool:
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return path in (Path(place).resolve() for place in places if place)


def _new_module(name: str, file: Path) -> ModuleType:
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    return module


def _import_package(name: str, folder: Path) -> None:
    """Import this very folder, though an installed package may have its name."""
    if (init := folder / "__init__.py").is_file():
        SourceFileLoader(name, str(init)).exec_module(_new_module(name, init))
    else:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
