"""The ``tirx-sync`` command. It exits with 1 for a faulty kernel and 2 for a faulty command."""

from __future__ import annotations

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path

from ..arch import Arch
from ..diagnostics import SyncError


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except SyncError as error:
        print(error, file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tirx-sync", description="Compile and check TIRx kernels."
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("tirx-sync")
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    emit = commands.add_parser("emit", help="print a kernel's CUDA, PTX, SASS or resources")
    emit.add_argument("kernel", metavar="FILE.py[:KERNEL]", help="a prim_func or an IRModule")
    emit.add_argument("--arch", type=_arch, default="sm_100a", help="default: %(default)s")
    emit.add_argument(
        "--stage",
        choices=("cuda", "ptx", "cubin", "sass", "resources"),
        default="ptx",
        help="default: %(default)s",
    )
    emit.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    emit.set_defaults(run=_emit, error=emit.error)

    check = commands.add_parser("check", help="report the synchronization faults in kernels")
    check.add_argument(
        "kernels", metavar="FILE.py[:KERNEL]", nargs="+", help="default: all of a file's kernels"
    )
    check.add_argument("--arch", type=_arch, default="sm_100a", help="default: %(default)s")
    check.add_argument(
        "--format", choices=("text", "json", "github"), default="text", help="default: %(default)s"
    )
    check.set_defaults(run=_check, error=check.error)

    doctor = commands.add_parser("doctor", help="show versions, the toolchain and the GPUs")
    doctor.set_defaults(run=_doctor)
    return parser


def _arch(name: str) -> str:
    try:
        return str(Arch.parse(name))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


# Each command imports what it needs, so that --help is quick and doctor survives a broken TVM.


def _emit(args: argparse.Namespace) -> int:
    from . import emit

    return emit.run(args)


def _check(args: argparse.Namespace) -> int:
    from . import check, kernel_files

    try:
        return check.run(args.kernels, args.arch, args.format)
    except kernel_files.UsageError as error:
        return args.error(str(error))


def _doctor(_args: argparse.Namespace) -> int:
    from . import doctor

    return doctor.run()
