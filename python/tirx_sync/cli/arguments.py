"""The arguments that several commands take."""

from __future__ import annotations

import argparse

from ..arch import Arch

DEFAULT_ARCH = "sm_100a"


def add_arch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", type=arch_name, default=DEFAULT_ARCH, help="default: %(default)s")


def arch_name(name: str) -> str:
    try:
        return str(Arch.parse(name))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
