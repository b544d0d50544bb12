"""The ``tirx-sync`` command. It exits with 1 for a faulty kernel and 2 for a faulty command.

Each command is a module whose ``add_parser`` sets ``run``, a function from the parsed arguments
to the exit status. None imports TVM or torch before it runs, so that ``--help`` is quick and
``doctor`` survives a broken TVM.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

from ..diagnostics import SyncError
from . import check, doctor, emit, run

_COMMANDS = (emit, check, run, doctor)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tirx-sync", description="Compile and check TIRx kernels."
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("tirx-sync")
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    args = parser.parse_args(argv)
    args.error = commands.choices[args.command].error
    try:
        return args.run(args)
    except SyncError as error:
        print(error, file=sys.stderr)
        return 1
