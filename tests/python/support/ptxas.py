"""ptxas on PTX text, through nvJitLink, so that no system toolkit is needed."""

import ctypes

from cuda.bindings import nvjitlink

from tirx_sync import Finding, SyncError
from tirx_sync.toolchain import nvidia

for root in nvidia.wheel_roots():  # The binding looks for the wheel in site-packages alone.
    for library in root.glob("lib/libnvJitLink.so.13"):
        ctypes.CDLL(str(library))


def assemble(ptx: str, arch: str) -> bytes:
    """The cubin, or a ``SyncError`` with what ptxas says."""
    options = [f"-arch={arch}", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        data = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise SyncError(Finding("ptxas", "error", log.decode(errors="replace"))) from None
    finally:
        nvjitlink.destroy(linker)
