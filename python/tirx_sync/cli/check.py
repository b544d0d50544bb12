"""``tirx-sync check``: run the checker on files, and print for people, programs or GitHub."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..diagnostics import Finding
from . import project
from .arguments import DEFAULT_ARCH, arch_name
from .source_file import UsageError, split

if TYPE_CHECKING:
    from .check_file import Outcome

# In a folder, these are programs. Importing one would run it.
_SCRIPTS = ("__main__.py", "setup.py")


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("check", help="report the synchronization faults in kernels")
    parser.add_argument(
        "kernels",
        metavar="FILE.py[:KERNEL]",
        nargs="*",
        help="default: all of a file's kernels; a folder stands for the Python files under it",
    )
    parser.add_argument(
        "--arch",
        type=arch_name,
        action="append",
        help="a target for the kernels that name none; may be repeated "
        f"(default: pyproject.toml's, or {DEFAULT_ARCH})",
    )
    parser.add_argument("--format", choices=project.FORMATS, help="default: text")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Print the findings. Give 1 if one is an error, but exit with 2 if a file went unchecked."""
    try:
        here = project.of(os.curdir)
        paths = args.kernels or [os.path.relpath(here.root / path) for path in here.paths]
        if not paths:
            raise UsageError("name a file or a folder, or set paths in [tool.tirx-sync]")
        plan = {given: list(_expand(given)) for given in paths}
    except UsageError as error:
        args.error(str(error))
    from .kernel_files import NO_KERNEL

    outcomes = {
        given: [_check_in_a_fork(spec, args.arch or own.arch, own.ignore) for spec, own in files]
        for given, files in plan.items()
    }
    every = [outcome for group in outcomes.values() for outcome in group]
    findings = list(dict.fromkeys(finding for each in every for finding in each.findings))
    failures = [failure for each in every for failure in each.failures]
    unchecked = sum(bool(each.failures) for each in every)
    empty = [
        f"{given} has {NO_KERNEL}"
        for given, group in outcomes.items()
        if not any(each.has_kernel or each.findings or each.failures for each in group)
    ]
    notes = list(dict.fromkeys(note for each in every for note in each.notes))
    if len(empty) == len(outcomes):
        args.error("\n".join(empty + notes))
    for message in empty + notes:
        print(f"note: {message}", file=sys.stderr)

    if isinstance(sys.stdout, io.TextIOWrapper):  # Findings quote source, in any script.
        sys.stdout.reconfigure(errors="backslashreplace")
    errors = sum(finding.severity == "error" for finding in findings)
    if (form := args.format or here.format) == "json":
        print(json.dumps(list(map(_record, findings)), indent=2))
    elif form == "github":
        for line in (*map(_annotation, findings), *(f"::error::{_escape(f)}" for f in failures)):
            print(line)
        for note in notes:
            print(f"::notice::{_escape(note)}")
    else:
        summary = f"{_count(errors, 'error')}, {_count(len(findings) - errors, 'warning')}"
        summary += f", {_count(unchecked, 'file')} not fully checked" if unchecked else ""
        summary += f", {len(notes)} skipped" if notes else ""
        print(*findings, summary, sep="\n")
    if failures:
        sys.stdout.flush()
        print(*(f"tirx-sync check: error: {each}" for each in failures), sep="\n", file=sys.stderr)
        sys.exit(2)
    return int(errors > 0)


def _expand(given: str) -> Iterator[tuple[str, project.Project]]:
    """``given``, or if it is a folder the Python files under it, outside hidden ones and venvs."""
    if not os.path.isdir(given):
        yield given, project.of(split(given)[0])
    seen = set()
    for top, folders, files in os.walk(given, followlinks=True):
        if (real := os.path.realpath(top)) in seen:
            folders.clear()
            continue
        seen.add(real)
        visible = (name for name in folders if not name.startswith("."))
        folders[:] = sorted(name for name in visible if not Path(top, name, "pyvenv.cfg").exists())
        for name in sorted(files):
            if name.lower().endswith(".py") and name[0] != "." and name not in _SCRIPTS:
                if not (own := project.of(top)).excludes(file := os.path.join(top, name)):
                    yield file, own


def _check_in_a_fork(spec: str, archs: Sequence[str], ignore: Sequence[str]) -> Outcome:
    """Give each file a process, so that what it imports, changes or ends affects no other."""
    from concurrent.futures.process import BrokenProcessPool

    from .. import _forks
    from . import check_file

    def check() -> Outcome:
        os.dup2(2, 1)  # Our own output may be piped.
        return check_file.run(spec, [*dict.fromkeys(archs)], ignore)

    try:
        with _forks.Pool(check, 1) as pool:
            return pool.submit().result()
    except BrokenProcessPool:
        status = "".join(f", with status {worker.exitcode}" for worker in pool.workers)
        return check_file.Outcome(failures=[f"{spec} ended its process{status}"])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _record(finding: Finding) -> dict[str, object]:
    where = finding.location
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "message": finding.message,
        "file": where and where.file,
        "line": where and where.line,
        "fix": finding.fix,
    }


def _annotation(finding: Finding) -> str:
    """A workflow command. GitHub places it only if the file is relative to the checkout."""
    properties = {"title": finding.rule}
    if where := finding.location:
        root = os.environ.get("GITHUB_WORKSPACE", os.curdir)
        properties = {
            "file": os.path.relpath(where.file, root),
            "line": str(where.line),
            **properties,
        }
    listed = ",".join(f"{name}={_escape(text, ':,')}" for name, text in properties.items())
    text = f"{finding.message}\nfix: {finding.fix}" if finding.fix else finding.message
    return f"::{finding.severity} {listed}::{_escape(text)}"


def _escape(text: str, separators: str = "") -> str:
    return "".join(f"%{ord(c):02X}" if c in f"%\r\n{separators}" else c for c in text)
