"""Native libraries whose calls to CUDA reach the simulated GPUs.

A library is loaded from a copy in which CUDA's symbols are the addresses of C functions that call
Python. No libcudart or libcuda takes part, so another library may have the real ones loaded.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import traceback
from collections.abc import Callable
from typing import Any

from cuda.bindings.runtime import cudaError_t

from .... import rules
from ....diagnostics import SyncError
from ...core.native import entry_point
from . import api, elf, signatures  # noqa: F401  (importing api registers the functions)
from .errors import CudaError, NotEmulated
from .images import Code
from .modules import Module
from .session import Session
from .signatures import Function, function

CUDA_SYMBOL = re.compile(r"(__cuda|cuda|cu)[A-Z]\w*")
_FOUR_BYTES = ("int", "CUdevice", "cudaStreamCaptureStatus", "CUstreamCaptureStatus")
_STATUS_OF_RULE = {
    "assertion": cudaError_t.cudaErrorAssert,
    "out-of-bounds": cudaError_t.cudaErrorIllegalAddress,
    "misaligned-access": cudaError_t.cudaErrorMisalignedAddress,
    "unsupported": cudaError_t.cudaErrorNotSupported,
}


class Client:
    """Gives one library its functions, and decides what becomes of their failures.

    A fault that stops a kernel, and a call that is not emulated, are errors of the run whatever the
    library makes of the status. What a GPU refuses too is only explained.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self._addresses: dict[str, int] = {}

    def address_of(self, symbol: str) -> int | None:
        """The C function for one of CUDA's symbols. If it is not emulated, a call of it fails."""
        if symbol not in self._addresses and CUDA_SYMBOL.fullmatch(symbol):
            found, per_thread = signatures.find(symbol)
            self._addresses[symbol] = self.entry_point(found or _refusal(symbol), per_thread)
        return self._addresses.get(symbol)

    def entry_point(self, served: Function, per_thread: bool = False) -> int:
        return entry_point(functools.partial(self.call, served, per_thread))

    def load(self, image: bytearray) -> tuple[ctypes.CDLL, str]:
        """Load a shared library from its bytes. Also returns a path by which to open it again."""
        elf.rebind(image, self.address_of)
        file = os.memfd_create("library")  # It stays open: the loader knows a library by its path.
        with open(file, "wb", closefd=False) as stream:
            stream.write(image)
        path = f"/proc/{os.getpid()}/fd/{file}"
        return ctypes.CDLL(path), path

    def new_module(self, codes: list[Code]) -> Module:
        return Module(codes, self.session.runtime.arch)

    def refused(self, served: Function, error: CudaError) -> int:
        """The status of a call that a GPU refuses too."""
        self.session.explain(served, error)
        return error.status

    def failed(self, served: Function, error: Exception) -> int:
        """The status of a call that has raised anything else."""
        if isinstance(error, SyncError):
            findings = list(error.findings)
        else:
            what = str(error) if isinstance(error, NotEmulated) else traceback.format_exc()
            findings = [rules.finding("unsupported", what, self.session.locate())]
        assert self.session.runtime.log
        for finding in findings:
            self.session.runtime.log.add(finding, fatal=True)
        status = _STATUS_OF_RULE.get(findings[0].rule, cudaError_t.cudaErrorLaunchFailure)
        self.session.thread.last_error = status
        return status

    def call(self, served: Function, per_thread: bool, words: Any) -> int:
        words = iter(words)
        arguments: dict[str, Any] = {"client": self}
        outs = []
        for parameter in served.parameters:
            if parameter.name:
                arguments[parameter.name] = _read("" if parameter.out else parameter.type, words)
            else:
                outs.append((parameter.type, next(words)))
        try:
            result = self.session.call(served, arguments, per_thread)
        except CudaError as error:
            return int(self.refused(served, error))
        except Exception as error:
            return int(self.failed(served, error))
        if served.returns:
            return _string(result) if served.returns == "str" else int(result)
        for (kind, to), value in zip(outs, result if len(outs) > 1 else [result], strict=False):
            if to:
                _write(kind, to, value)
        return 0


def _refusal(symbol: str) -> Function:
    def refuse(cuda: Session) -> None:
        raise NotEmulated(symbol)

    return Function(symbol, (), None, refuse, frozenset())


def _read(kind: str, words: Any) -> Any:
    word = next(words)
    if kind == "int":
        return ctypes.c_int32(word).value
    if kind == "str":
        return os.fsdecode(ctypes.string_at(word)) if word else ""
    if kind == "int[3]":
        return [each & 0xFFFFFFFF for each in (word, next(words), next(words))]
    if kind == "dim3":  # A struct of 12 bytes takes two words.
        return [word & 0xFFFFFFFF, word >> 32, next(words) & 0xFFFFFFFF]
    return word


def _write(kind: str, to: int, value: Any) -> None:
    if kind == "dim3":
        (ctypes.c_uint32 * 3).from_address(to)[:] = value
    elif kind == "float":
        ctypes.c_float.from_address(to).value = value
    elif kind in _FOUR_BYTES:
        ctypes.c_int32.from_address(to).value = value
    else:
        ctypes.c_uint64.from_address(to).value = _string(value) if kind == "str" else value


_strings: dict[bytes, Any] = {}


def _string(text: bytes) -> int:
    """The address of a C string that lasts."""
    return ctypes.addressof(_strings.setdefault(text, ctypes.create_string_buffer(text)))


@function(
    "cudaGetDriverEntryPointByVersion(str symbol, out pointer, int version, flags, out int)",
    "cudaGetDriverEntryPoint(str symbol, out pointer, flags, out int)",
    "cuGetProcAddress(str symbol, out pointer, int version, flags, out int)",
)
def _get_entry_point(cuda: Session, symbol: str, client: Client | None = None) -> tuple[int, int]:
    address = (client or _default_client(cuda)).address_of(symbol)
    return address or 0, int(not address)


_default_client: Callable[[Session], Client] = functools.cache(Client)
