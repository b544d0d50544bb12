"""The arguments that several commands take."""

from __future__ import annotations

import argparse

from ..arch import Arch


def add_arch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", type=_arch, default="sm_100a", help="default: %(default)s")


def _arch(name: str) -> str:
    try:
        return str(Arch.parse(name))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
