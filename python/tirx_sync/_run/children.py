"""However a process of a checked run starts a Python, that joins the run and is awaited."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import wrapt

from .._stand_in import stand_in
from .settings import Settings

_PYTHON = re.compile(r"\b(python[\d.]*|pytest|torchrun)(?![\w./-])")
_ISOLATING = re.compile(r"-[bBdiOPqsSuv]*[EI][bBdEiIOPqsSuv]*[cm]?")
_putenv = os.putenv


class Children:
    """``settings`` gives the run's, and the leader waits while ``presence`` is open anywhere."""

    def __init__(self, settings: Callable[[], Settings], presence: int) -> None:
        self._settings, self._presence = settings, presence
        self._inherited_names = frozenset(settings().variables({}))

    def install(self) -> None:
        wrapt.wrap_function_wrapper(subprocess.Popen, "__init__", self._open_process)
        for names, replacement in (
            (("putenv", "unsetenv"), self._change_environment),
            (("execv", "execve", "posix_spawn", "posix_spawnp"), self._execute),
            (("system",), self._run_shell),
        ):
            for name in names:
                setattr(os, name, stand_in(getattr(os, name), replacement))

    def _change_environment(self, change: Any, *args: Any) -> None:
        """Whatever the program does to ``os.environ``, its children inherit the run."""
        name, *value = map(os.fsdecode, args)
        if name in self._inherited_names:
            _putenv(name, self._settings().variables({name: "".join(value)})[name])
        else:
            change(*args)

    def _open_process(self, start: Any, _process: object, args: Any, kwargs: Any) -> None:
        call = inspect.signature(start).bind(*args, **kwargs)
        given = call.arguments
        if not isinstance(given["args"], str | bytes | os.PathLike):
            given["args"] = list(given["args"])
        given["args"], given["env"] = self._joining(given["args"], given.get("env"))
        if _starts_python(given["args"]) and given.get("close_fds", True):
            given["pass_fds"] = (*given.get("pass_fds", ()), self._presence)
        with self._lending_presence(given["args"]):
            start(*call.args, **call.kwargs)

    def _execute(self, execute: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3:  # The path, the arguments and an environment.
            args = args[0], *self._joining(*args[1:])
        with self._lending_presence(args[1] if len(args) > 1 else ()):
            return execute(*args, **kwargs)

    def _run_shell(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        with self._lending_presence([*args, *kwargs.values()]):
            return run(*args, **kwargs)

    def _joining(self, command: Any, given: Mapping[Any, Any] | None) -> tuple[Any, dict[str, str]]:
        """The command and its environment, changed so that it joins."""
        items = (os.environ if given is None else given).items()
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in items}
        settings = Settings.inherited(environment) or self._settings()  # It may start another run.
        if (heeding := _heeding_environment(command)) is not None:
            kept = (name for name in environment if not name.startswith("PYTHON"))
            command, environment = heeding, {name: environment[name] for name in kept}
        return command, environment | settings.variables(environment)

    @contextlib.contextmanager
    def _lending_presence(self, command: Any) -> Iterator[None]:
        """The program may end before the child has come far enough to hold the lock itself."""
        before = os.get_inheritable(self._presence)
        os.set_inheritable(self._presence, before or _starts_python(command))
        try:
            yield
        finally:
            os.set_inheritable(self._presence, before)


def _words(command: Any) -> list[str]:
    return list(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))


def _starts_python(command: Any) -> bool:
    return any(map(_PYTHON.search, _words(command)))


def _heeding_environment(command: Any) -> list[str] | None:
    """A command of ``python -I`` or ``-E``, with the rest of what those options do."""
    words = _words(command)
    if len(words) < 2 or not _starts_python(words[0]):
        return None
    for index, word in enumerate(words[1:], 1):
        if _ISOLATING.fullmatch(word):
            rest = word.replace("E", "").replace("I", "sP" if sys.version_info >= (3, 11) else "s")
            words[index : index + 1] = [rest] if rest != "-" else []
            return _heeding_environment(words) or words
        is_value = words[index - 1] in ("-W", "-X")
        if not is_value and (not word.startswith("-") or word in ("-c", "-m", "--")):
            break
    return None
