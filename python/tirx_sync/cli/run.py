"""``tirx-sync run``: run a GPU program, unedited, on simulated GPUs."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path

from .. import rules
from .._run import cuda_program
from .._run.leader import Leader, new_journal
from .._run.settings import Settings
from ..arch import Arch
from ..diagnostics import SyncError
from .arguments import add_arch

_LARGEST = 2**63 - 1
_MOST_GPUS = 64


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "run",
        help="run a torch, Triton, TVM, CuTe DSL or CUDA C++ program on simulated GPUs",
        usage="%(prog)s [OPTIONS] (PROGRAM.py | PROGRAM.cu | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    add_arch(parser)
    add = parser.add_argument
    add(
        "--gpus", type=_between(1, _MOST_GPUS), metavar="N", help="default: 1, or one for each rank"
    )
    add(
        "--nproc-per-node",
        "--nproc_per_node",
        dest="ranks",
        type=_between(1, _MOST_GPUS),
        metavar="N",
        help="run N ranks of the program, as torchrun does",
    )
    add("--no-multicast", action="store_true", help="the GPUs have no multicast addresses")
    add("--seed", type=_between(0), default=0, metavar="N", help="the schedule; default: 0")
    add("--ignore", action="append", default=[], metavar="RULE", help="silence a rule; may repeat")
    add(
        "--max-steps",
        type=_between(1),
        metavar="N",
        help="the most warp instructions for which the host waits at a time",
    )
    add("--max-memory", type=_size, metavar="SIZE", help="the memory of a GPU, such as 16G")
    add(
        "--max-configs",
        type=_between(1),
        metavar="N",
        help="autotune over N configurations, which the seed picks; default: all",
    )
    add("--show-generated", action="store_true", help="list the idioms in Triton's own code")
    add("--nvcc-flags", default="", metavar="FLAGS", help="for a .cu file: --nvcc-flags='-O2 b.cu'")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, help="the file, and its arguments")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Return the program's own exit status if that is not zero, or else 1 after any error."""
    command = _command(args)
    ignore = [rule for given in args.ignore for rule in given.split(",")]
    try:
        rules.validate(ignore, "--ignore")
    except SyncError as error:
        args.error(f"{error.findings[0].message}; {error.findings[0].fix}")
    chip = Arch.parse(args.arch).sm  # A GPU has all of its chip's features.
    limits = {name: vars(args)[name] for name in ("max_steps", "max_memory") if vars(args)[name]}
    with new_journal() as journal:
        settings = Settings(
            f"sm_{chip}{'a' if chip >= 90 else ''}",
            journal,
            leader=os.getpid(),
            seed=args.seed,
            gpus=args.gpus or args.ranks or 1,
            multicast=not args.no_multicast,
            limits=limits,
            max_configs=args.max_configs,
            ignore=ignore,
        )
        return Leader(settings, show_generated=args.show_generated).supervise(command)


def _command(args: argparse.Namespace) -> list[str]:
    argv = (args.module or []) + args.program
    argv = argv[1:] if argv[:1] == ["--"] else argv
    if not argv:
        args.error("give a PROGRAM.py, a PROGRAM.cu, or -m MODULE")
    is_cuda = args.module is None and argv[0].lower().endswith(".cu")
    if args.nvcc_flags and not is_cuda:
        args.error("--nvcc-flags is for a PROGRAM.cu")
    launcher = [cuda_program.__file__, args.nvcc_flags] if is_cuda else []
    python = [sys.executable]
    if args.ranks:
        if is_cuda or not importlib.util.find_spec("torch"):
            args.error("--nproc-per-node takes a Python program, and needs torch")
        if args.gpus and args.gpus < args.ranks:
            args.error(f"--nproc-per-node {args.ranks} needs as many GPUs, got --gpus {args.gpus}")
        python += ["-m", "tirx_sync._run.torchrun", str(args.ranks)]
    if args.module is None:
        if not os.path.exists(argv[0]):
            args.error(f"no such file: {argv[0]}")
        if os.path.isfile(argv[0]) and Path(argv[0]).read_bytes().startswith(b"\x7fELF"):
            args.error(f"{argv[0]} is a binary, whose CUDA cannot be replaced; give its .cu file")
        return [*python, "--", *launcher, *argv]
    top = argv[0].partition(".")[0] or "?"
    if not (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)):
        args.error(f"no module named {argv[0]}")
    return [*python, "-m", *argv]


def _between(low: int, high: int = _LARGEST) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be in {low}..{high}, got {text}")
        return int(text)

    return integer


def _size(text: str) -> int:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE):
        nbytes = int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))
        if 1 <= nbytes <= _LARGEST:
            return nbytes
    raise argparse.ArgumentTypeError(f"must be a size such as 512M or 16G, got {text!r}")
