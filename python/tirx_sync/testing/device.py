"""One way to run a kernel, on a GPU or in the simulator."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..arch import Arch
from ..toolchain import gpu

if TYPE_CHECKING:
    import tvm


@dataclass(frozen=True)
class Device:
    """The simulator, or this machine's first GPU. ``str(device)`` says which."""

    arch: str
    simulated: bool
    seed: int = 0

    def __str__(self) -> str:
        return f"a simulated {self.arch}" if self.simulated else str(gpu.visible()[0])

    def run(self, func: tvm.tirx.PrimFunc | tvm.IRModule, *args: Any) -> None:
        """Run a kernel to its end. NumPy arrays among ``args`` change in place."""
        import numpy as np
        import tvm

        from .. import sim

        if self.simulated:
            sim.run(func, *args, arch=self.arch, seed=self.seed)
            return
        with tvm.target.Target({"kind": "cuda", "arch": self.arch}) as target:
            module = tvm.compile(func, target=target, tir_pipeline="tirx")
        arrays = {id(arg): arg for arg in args if isinstance(arg, np.ndarray)}
        tensors = {key: tvm.runtime.tensor(array, tvm.cuda(0)) for key, array in arrays.items()}
        module(*(tensors.get(id(arg), arg) for arg in args))
        tvm.cuda(0).sync()
        for key, array in arrays.items():
            if array.flags.writeable:
                array[...] = tensors[key].numpy()


def find_device(arch: str, *others: str) -> Device:
    """The first GPU if it can run code for one of the targets, or else a simulated ``arch``.

    Examples
    --------
    >>> find_device("sm_100a", "sm_100f").run(kernel, a, b)
    """
    targets = [Arch.parse(name) for name in (arch, *others)]
    for present in gpu.visible()[:1]:
        if any(map(present.arch.includes, targets)):
            return Device(str(present.arch), simulated=False)
    return Device(arch, simulated=True)
