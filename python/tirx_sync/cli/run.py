"""``tirx-sync run``: run a GPU program, unedited, on a simulated GPU."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import runpy
import sys
import threading
import traceback
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

from .. import rules
from ..diagnostics import SyncError
from .arguments import add_arch

if TYPE_CHECKING:
    from ..sim.emulation.device import Device, Log

_LIBRARIES = ("tirx_sync", "torch", "triton", "tvm", "tvm_ffi")


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "run",
        help="run a torch, Triton or TVM program on a simulated GPU",
        usage="%(prog)s [-h] [--arch ARCH] [--seed N] [--ignore RULE] "
        "(PROGRAM.py | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    add_arch(parser)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the schedule; default: 0")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="RULE", help="silence a rule; may repeat"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the file, and its arguments")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Return the program's own exit status if that is not zero, or else 1 after any error."""
    as_module = args.module is not None
    argv = (args.module or []) + args.program
    argv = argv[1:] if argv[:1] == ["--"] else argv
    if not argv:
        args.error("give a PROGRAM.py, or -m MODULE")
    if not as_module and not os.path.exists(argv[0]):
        args.error(f"no such file: {argv[0]}")
    folder = os.getcwd() if as_module else os.path.dirname(os.path.realpath(argv[0]))
    if as_module and not _exists(argv[0], folder):
        args.error(f"no module named {argv[0]}")
    if not 0 <= args.seed < 2**63:
        args.error(f"--seed must be in 0..2**63 - 1, got {args.seed}")
    ignore = [rule for given in args.ignore for rule in given.split(",")]
    try:
        rules.validate(ignore, "--ignore")
    except SyncError as error:
        args.error(f"{error.findings[0].message}; {error.findings[0].fix}")

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # What is not emulated must not reach a real GPU.
    os.environ["TIRX_SYNC_RUN"] = json.dumps([args.arch, args.seed, ignore])  # For xdist's workers.
    from ..sim.emulation import process as emulation

    device = emulation.install(args.arch, args.seed, ignore)
    assert device.log is not None
    sys.argv[:] = argv
    sys.path.insert(0, folder)
    status = _execute(argv[0], as_module, device.log)
    threading._shutdown()  # type: ignore[attr-defined]  # The program's threads end first.
    with contextlib.suppress(SyncError):  # The log has it.
        device.finish()
    device.log.write(_summary(device, device.log))
    return status or int(device.log.failed)


def _exists(module: str, folder: str) -> bool:
    top = module.partition(".")[0] or "?"
    return bool(PathFinder.find_spec(top, [folder]) or importlib.util.find_spec(top))


def _execute(target: str, as_module: bool, log: Log) -> int:
    try:
        if as_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        log.write(str(exit.code))
        return 1
    except Exception as error:
        log.write(_describe(error, log))
        return 1
    return 0


def _describe(error: Exception, log: Log) -> str:
    """The traceback from the program's own first frame. The log prints a finding only once."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    if not isinstance(error, SyncError):
        return "".join(traceback.format_exception(type(error), error, trace)).rstrip()
    for finding in error.findings:
        log.add(finding, fatal=True)
    frames = traceback.StackSummary.extract(
        (frame, line)
        for frame, line in traceback.walk_tb(trace)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
        and os.path.isfile(frame.f_code.co_filename)
    )
    return "".join(["The program stopped at:\n", *frames.format()]).rstrip()


def _summary(device: Device, log: Log) -> str:
    def count(number: int, one: str, many: str) -> str:
        return f"{number} {one if number == 1 else many}"

    found = [
        count(number, severity, f"{severity}s")
        for severity in ("error", "warning")
        if (number := sum(finding.severity == severity for finding in log.findings))
    ]
    launches = count(device.launches, "launch", "launches")
    verdict = " and ".join(found) or "no findings"
    ignored = f" ({log.ignored} ignored)" if log.ignored else ""
    return f"tirx-sync: {launches} on a {device.name}, {verdict}{ignored}"
