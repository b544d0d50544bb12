"""The kernels of one CUDA module, as TVM's passes leave them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import tvm

from .. import rules
from ..diagnostics import Finding
from ..toolchain import advice
from . import cuda_source, source_lines
from .kernel_attributes import DYNAMIC_SHARED
from .silencing import is_silenced


@dataclass(frozen=True)
class DeviceModule:
    module: tvm.IRModule
    target: tvm.target.Target

    @property
    def kernels(self) -> dict[str, tvm.tirx.PrimFunc]:
        """By their names in the CUDA source."""
        functions = self.module.functions_items()
        return {str(f.attrs.get("global_symbol", name.name_hint)): f for name, f in functions}

    def marked_cuda(self) -> str:
        """Its source, with the user's line in a comment before each statement."""
        module = self.module.clone()
        with source_lines.marked():
            for name, func in self.module.functions_items():
                module[name] = source_lines.add_marks(func)
        with cuda_source.source_only():
            return tvm.get_global_func("target.build.cuda")(module, self.target).inspect_source()

    def dynamic_shared_bytes(self, name: str) -> int | None:
        """What a launch of the kernel asks for. ``None`` if that depends on its arguments."""
        size = self.kernels[name].attrs.get(DYNAMIC_SHARED) if name in self.kernels else None
        return None if size is None else int(size)

    def findings(self, cuda: str, log: str, options: Sequence[str] = ()) -> list[Finding]:
        """The advice in ptxas's log of ``cuda``, without what the user has silenced."""
        kernels, arch, findings = self.kernels, self.target.attrs["arch"], []
        for finding, name in advice.read(log, cuda, arch, self.marked_cuda, options):
            concerned = [kernels[name]] if name in kernels else list(kernels.values())
            if finding.location is None and len(concerned) == 1:
                where = source_lines.location(concerned[0].span)
                finding = dataclasses.replace(finding, location=where)
            ignored = all(finding.rule in rules.ignored_by(kernel) for kernel in concerned)
            if not (ignored or is_silenced(finding)):
                findings.append(finding)
        return findings
