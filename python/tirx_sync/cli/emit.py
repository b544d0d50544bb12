"""``tirx-sync emit``: print one stage of a compiled kernel."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..diagnostics import SyncError
from .arguments import add_arch


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("emit", help="print a kernel's CUDA, PTX, SASS or resources")
    parser.add_argument("kernel", metavar="FILE.py[:KERNEL]", help="a prim_func or an IRModule")
    add_arch(parser)
    parser.add_argument(
        "--stage",
        choices=("cuda", "ptx", "cubin", "sass", "resources"),
        default="ptx",
        help="default: %(default)s",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: standard output"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from .._emit import emit
    from . import kernel_files

    if args.stage == "cubin" and args.output is None and sys.stdout.isatty():
        args.error("a cubin is binary; give --output FILE")
    kernels, findings, failure = kernel_files.load(args.kernel)
    if findings:
        raise SyncError(*findings)
    if failure or not kernels:
        args.error(failure or f"{args.kernel} has {kernel_files.NO_KERNEL}")
    if len(kernels) > 1:
        args.error(f"name one kernel, as {args.kernel}:KERNEL; the file has {', '.join(kernels)}")
    (kernel,) = kernels.values()
    code = emit(kernel, args.arch)
    try:
        if args.stage == "resources":
            result = "".join(f"{name}: {use}\n" for name, use in code.resources_by_kernel.items())
        else:
            result = getattr(code, args.stage)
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
