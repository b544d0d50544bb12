"""``tirx-sync check``: run the checker on files, and print for people, programs or GitHub."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence

import tvm

from ..checker import check
from ..diagnostics import Finding, SyncError
from . import kernel_files


def run(specs: Sequence[str], arch: str, form: str) -> int:
    """Print the findings, and give 1 if one is an error."""
    findings = list(dict.fromkeys(finding for spec in specs for finding in _check(spec, arch)))
    if form == "json":
        print(json.dumps(list(map(_record, findings)), indent=2))
    else:
        for finding in findings:
            print(_annotation(finding) if form == "github" else finding)
    errors = sum(finding.severity == "error" for finding in findings)
    if form == "text":
        print(f"{_count(errors, 'error')}, {_count(len(findings) - errors, 'warning')}")
    return int(errors > 0)


def _check(spec: str, arch: str) -> Iterator[Finding]:
    try:
        for kernel in kernel_files.load(spec).values():
            functions = kernel.functions.values() if isinstance(kernel, tvm.IRModule) else [kernel]
            for func in functions:
                if isinstance(func, tvm.tirx.PrimFunc):
                    yield from check(func, arch)
    except SyncError as error:  # An intrinsic refused its arguments while the file was traced.
        yield from error.findings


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
