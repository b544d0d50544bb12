"""The process that reads a checked run's journal, and gives its exit status."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

from .. import rules
from ..diagnostics import count_generated
from ..sink import Journal
from .settings import Settings

_POLL_SECONDS = 0.05
_POLLS_BEFORE_NOTICE = 60
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def new_journal() -> Iterator[str]:
    file, path = tempfile.mkstemp(prefix="tirx-sync-", suffix=".jsonl")
    os.close(file)
    creator = os.getpid()
    try:
        yield path
    finally:
        if os.getpid() == creator:  # A forked child comes here too.
            os.remove(path)


class Leader:
    def __init__(self, settings: Settings, *, show_generated: bool = False) -> None:
        self._show_generated = show_generated
        self._settings = settings
        self._journal = Journal(settings.journal)
        self._shown: set[str] = set()
        self._concluded = 0  # How many errors the last conclusion counted.

    def supervise(self, command: Sequence[str]) -> int:
        """Run a program. Returns its exit status if that is not 0, or else 1 after any error."""
        environment = {**os.environ, **self._settings.variables(os.environ)}
        if environment.pop("TRITON_INTERPRET", "0") != "0":  # Programs choose a device by it.
            _show("tirx-sync: note: TRITON_INTERPRET is ignored, so that the kernels are checked")
        libc = ctypes.CDLL(None)
        program = subprocess.Popen(
            command,
            env=environment,
            close_fds=False,
            preexec_fn=lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        with _passing_signals_to(program):
            while program.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    program.wait(_POLL_SECONDS)
                self._show_news()
        if (status := program.returncode) < 0:
            _show(f"tirx-sync: the program was ended by {signal.Signals(-status).name}")
            status = 128 - status
        else:
            self._await_descendants()
        failed = self.conclude()
        _show(self._summary())
        return status or int(failed)

    def conclude(self) -> bool:
        """Show what no process has shown. Returns whether there was an error."""
        self._show_news()
        if self._journal.busy:
            message = "a process ended before its queued launches had run"
            _show(str(rules.finding("unchecked-launch", message)))
        generated = self._journal.distinct("generated")
        if generated and self._show_generated:
            _show("\n".join(entry.text for entry in generated))
        elif generated:
            _show(f"tirx-sync: {count_generated(entry.rule for entry in generated)}")
        self._concluded = self._count_errors()
        return self._concluded > 0

    def has_new_errors(self) -> bool:
        """Whether any have come since :meth:`conclude`, in the leader's own process."""
        if os.getpid() != self._settings.leader:
            return False
        self._show_news()
        return self._count_errors() > self._concluded

    def fail_on_new_errors(self) -> None:
        """For Python's exit, whose handlers cannot change the status. One of libc's can."""
        if self.has_new_errors():
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)

    def _count_errors(self) -> int:
        return len(self._journal.distinct("error")) + bool(self._journal.busy)

    def _show_news(self) -> None:
        entries = self._journal.read()
        self._shown.update(entry.key for entry in entries if entry.shown)
        for entry in entries:
            if entry.key not in self._shown:
                self._shown.add(entry.key)
                _show(entry.text)

    def _await_descendants(self) -> None:
        with open(self._journal.path, "rb") as file:
            for polls in itertools.count():
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return
                if polls == _POLLS_BEFORE_NOTICE:
                    _show("tirx-sync: waiting for Python processes that the program left running")
                time.sleep(_POLL_SECONDS)
                self._show_news()

    def _summary(self) -> str:
        journal, settings = self._journal, self._settings
        counts = {kind: len(journal.distinct(kind)) for kind in ("warning", "ignored")}
        counts["error"] = self._count_errors()
        verdicts = [
            _count(counts[kind], kind, "s") for kind in ("error", "warning") if counts[kind]
        ]
        if journal.launches:
            gpu = f"simulated {settings.arch}"
            gpus = f"a {gpu}" if settings.gpus == 1 else f"{settings.gpus} {gpu} GPUs"
            ran = f"{_count(journal.launches, 'launch', 'es')} on {gpus}"
            verdicts = verdicts or ["no findings"]
        else:
            ran = "no kernel was checked"
        ignored = f" ({counts['ignored']} ignored)" if counts["ignored"] else ""
        parts = [ran, " and ".join(verdicts) + ignored]
        if journal.left_out:
            parts.append(f"{_count(journal.left_out, 'configuration', 's')} left out")
        return f"tirx-sync: {', '.join(filter(None, parts))}"


@contextlib.contextmanager
def _passing_signals_to(program: subprocess.Popen[bytes]) -> Iterator[None]:
    def pass_on(number: int, _frame: object) -> None:
        if number != signal.SIGINT or not _in_foreground():  # Ctrl-C has reached the program too.
            program.send_signal(number)

    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
    previous = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    with contextlib.suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _count(number: int, noun: str, plural: str) -> str:
    return f"{number} {noun}{plural * (number != 1)}"


def _show(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
