"""``tirx-sync emit``: print one stage of a compiled kernel."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..diagnostics import SyncError, report
from . import project
from .arguments import DEFAULT_ARCH, arch_name
from .source_file import UsageError, split


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("emit", help="print a kernel's CUDA, PTX, SASS or resources")
    parser.add_argument("kernel", metavar="FILE.py[:KERNEL]", help="a prim_func or an IRModule")
    parser.add_argument(
        "--arch", type=arch_name, help=f"default: the kernel's, pyproject.toml's, or {DEFAULT_ARCH}"
    )
    parser.add_argument(
        "--stage",
        choices=("cuda", "ptx", "cubin", "sass", "resources", "skeleton"),
        default="ptx",
        help="default: %(default)s",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: standard output"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from .._emit import emit
    from ..testing import skeleton
    from . import kernel_files

    if args.stage == "cubin" and args.output is None and sys.stdout.isatty():
        args.error("a cubin is binary; give --output FILE")
    file = Path(split(args.kernel)[0])
    if args.output is not None and _is_source(args.output, file):
        args.error(f"--output would overwrite the Python source {args.output}")
    kernels, findings, failure, skipped = kernel_files.load(args.kernel)
    if findings:
        raise SyncError(*findings)
    if failure or not kernels:
        args.error(failure or "\n".join([f"{args.kernel} has {kernel_files.NO_KERNEL}", *skipped]))
    if len(kernels) > 1:
        args.error(f"name one kernel, as {file}:KERNEL; the file has {', '.join(kernels)}")
    (kernel,) = kernels.values()
    try:
        arch = args.arch or (kernel_files.own_targets(kernel) or project.of(file).arch)[0]
    except (UsageError, ValueError) as error:
        args.error(str(error))
    code = emit(kernel, arch)
    try:
        if args.stage == "resources":
            result = "".join(f"{name}: {use}\n" for name, use in code.resources_by_kernel.items())
        elif args.stage == "skeleton":
            result = skeleton(kernel, arch) + "\n"
        else:
            result = getattr(code, args.stage)
        if args.stage in ("cubin", "sass", "resources"):
            report(code.findings, strict=False)
    except SyncError:
        raise
    except Exception as error:  # TVM refuses the kernel, or a tool is missing.
        print(f"{args.kernel}: error: {kernel_files.describe(error)}", file=sys.stderr)
        return 1
    data = result.encode() if isinstance(result, str) else result
    if args.output is None:
        sys.stdout.buffer.write(data)
        return 0
    try:
        args.output.write_bytes(data)
    except OSError as error:
        args.error(f"cannot write {args.output}: {error.strerror}")
    return 0


def _is_source(output: Path, file: Path) -> bool:
    """Whether it is the kernel's file under any name, or another that exists and is Python."""
    if not output.is_file():
        return False
    return output.resolve().suffix.lower() == ".py" or (file.exists() and output.samefile(file))
