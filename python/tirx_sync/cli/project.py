"""A project's defaults, from the ``[tool.tirx-sync]`` table of its pyproject.toml."""

from __future__ import annotations

import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from .. import rules
from ..arch import Arch
from .arguments import DEFAULT_ARCH
from .source_file import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMATS = ("text", "json", "github")


@dataclass(frozen=True)
class Project:
    """``paths`` and the patterns of ``exclude`` are relative to ``root``."""

    root: Path = Path()
    arch: tuple[str, ...] = (DEFAULT_ARCH,)
    paths: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    format: str = "text"

    def excludes(self, file: str) -> bool:
        """Whether a pattern matches the file, or a folder of the project that holds it."""
        path = Path(file).resolve()
        inside = path.relative_to(self.root) if path.is_relative_to(self.root) else path
        places = (inside, *inside.parents)
        return any(place.match(pattern) for place in places for pattern in self.exclude)


def of(path: str | Path) -> Project:
    """The nearest table in the folders above ``path``. Raises ``UsageError`` if it is faulty."""
    path = Path(path).resolve()
    for file in filter(Path.is_file, (each / "pyproject.toml" for each in (path, *path.parents))):
        try:
            table = tomllib.loads(file.read_text("utf-8-sig")).get("tool", {}).get("tirx-sync")
            if table is not None:
                return _read(table, file.parent)
        except (OSError, ValueError) as error:
            raise UsageError(f"{file}: {error}") from None
    return Project()


def _read(table: Any, root: Path) -> Project:
    keys = [field.name for field in fields(Project)[1:]]
    if not isinstance(table, dict):
        raise ValueError(f"tool.tirx-sync must be a table, got {table!r}")
    values: dict[str, Any] = {}
    for key, value in table.items():
        if key not in keys:
            raise ValueError(f"[tool.tirx-sync] has no key {key!r}; it has {', '.join(keys)}")
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) and item for item in items):
            raise ValueError(f"{key} must be a string or a list of strings, got {value!r}")
        values[key] = value if key == "format" else tuple(items)
    project = Project(root, **values)
    if project.format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {project.format!r}")
    if not [Arch.parse(name) for name in project.arch]:
        raise ValueError("arch must name a target, got []")
    rules.validate(project.ignore)
    return project
