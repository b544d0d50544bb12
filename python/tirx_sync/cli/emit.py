"""``tirx-sync emit``: print one stage of a compiled kernel."""

from __future__ import annotations

import argparse
import sys

from ..toolchain.emit import emit
from . import kernel_files


def run(args: argparse.Namespace) -> int:
    if args.stage == "cubin" and args.output is None and sys.stdout.isatty():
        args.error("a cubin is binary; give --output FILE")
    try:
        kernels = kernel_files.load(args.kernel)
    except kernel_files.UsageError as error:
        args.error(str(error))
    if len(kernels) > 1:
        args.error(f"name one kernel, as {args.kernel}:KERNEL; the file has {', '.join(kernels)}")
    (kernel,) = kernels.values()
    code = emit(kernel, args.arch)
    if args.stage == "resources":
        result = "".join(f"{name}: {used}\n" for name, used in code.resources_by_kernel.items())
    else:
        result = getattr(code, args.stage)
    data = result.encode() if isinstance(result, str) else result
    if args.output is None:
        sys.stdout.buffer.write(data)
        return 0
    try:
        args.output.write_bytes(data)
    except OSError as error:
        args.error(f"cannot write {args.output}: {error.strerror}")
    return 0
