"""A simulated ``tvm.cuda(0)``, for programs that were written for a GPU."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi

from ....arch import Arch
from ....compiler import cuda_source
from ... import tensor_map
from ...core.native import callback, shim
from ...host import cuda_module
from ...host.device_api import device_api
from ..device import Origin, Runtime, user_location


class _Gpu:
    """The memory and streams of ``tvm.cuda(0)``."""

    def __init__(self, device: Runtime) -> None:
        self.device = device
        self.attributes: dict[int, Any] = {}
        self._allocations = 0
        self._thread = threading.local()

    def allocate(self, index: int, nbytes: int, freed: Sequence[int]) -> int:
        for address in freed:
            self.device.system.free(address)
        if index != 0:
            raise ValueError(f"only cuda:0 is simulated, got cuda:{index}")
        self._allocations += 1
        return self.device.system.allocate(f"tensor {self._allocations}", 0, nbytes)

    def host_address(self, address: int, nbytes: int, write: bool) -> int:
        """For a copy, which has just waited for its stream and may race with the others."""
        host = self.device.system.host_address(address, nbytes, write=False)
        stream = self.device.stream(self._thread.synchronized)
        access = self.device.memory.access(address, nbytes, write=write)
        stream.submit(Origin("a copy", user_location()), [access])
        stream.synchronize()
        return host

    def create_stream(self) -> int:
        return self.device.new_stream().handle

    def synchronize(self, stream: int) -> None:
        self._thread.synchronized = stream
        self.device.stream(stream).synchronize()

    def order(self, first: int, second: int) -> None:
        self.device.stream(second).wait(self.device.stream(first).record())


def install(device: Runtime) -> None:
    """Make ``device`` TVM's ``tvm.cuda(0)`` for the rest of the process."""
    arch, model = device.arch, device.model
    gpu = device_api().gpu = _Gpu(device)
    gpu.attributes = {  # By TVM's DeviceAttrKind.
        1: model.threads_per_block,
        2: 32,
        3: model.static_shared,
        4: f"{arch.sm // 10}.{arch.sm % 10}",
        5: device.name,
        6: model.clock_khz,
        7: model.sm_count,
        8: "[1024, 1024, 64]",
        9: model.registers,
        11: 13000,
        13: model.l2_cache,
        14: model.memory,
        15: model.memory,
    }
    stock_build = tvm_ffi.get_global_func("target.build.cuda")

    def build(module: tvm.IRModule, target: tvm.target.Target) -> tvm_ffi.Module:
        if cuda_source.wants_source_only():
            return stock_build(module, target)
        with cuda_source.source_only():
            stock = stock_build(module, target)
        return load(shim().serialize(stock), Arch.parse(str(target.attrs["arch"])))

    def load(serialized: bytes, wanted: Arch = arch) -> tvm_ffi.Module:
        def launch(*launch: Any) -> None:
            if not arch.includes(wanted):
                raise RuntimeError(f"a kernel for {wanted} cannot run on the simulated {arch}")
            device.stream(tvm_ffi.get_raw_stream(tvm.cuda(0))).launch(*launch)

        logged = device.logging_refusals()
        return cuda_module.simulate(bytes(serialized), str(wanted), launch, logged)

    tvm_ffi.register_global_func("target.build.cuda", callback(build), override=True)
    tvm_ffi.register_global_func("ffi.Module.load_from_bytes.cuda", callback(load), override=True)
    encoder = callback(tensor_map.encode_for_tvm)
    tvm_ffi.register_global_func(tensor_map.TVM_ENCODER, encoder, override=True)
