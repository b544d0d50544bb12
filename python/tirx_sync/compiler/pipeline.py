"""Our passes, around those of TVM's ``"tirx"`` pipeline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.compilation_pipeline import PIPELINE_MAP, register_tir_pipeline

from . import kernel_attributes, options, source_lines, tensor_maps
from .lowering import lower_func, requests_of, target_arch
from .tmem_buffers import resolve_loaded_addresses

Check = Callable[[tirx.PrimFunc, options.CheckMode], None]


def _prepare(func: tirx.PrimFunc, check: Check) -> tirx.PrimFunc:
    """Everything that happens to a kernel before TVM sees it."""
    tensor_maps.check_addresses(func)
    func = lower_func(func, target_arch(func))
    if requests_of(func) is not None and (mode := options.current().check) != "off":
        check(func, mode)
    if (limit_ms := options.current().watchdog_ms) is not None:
        from .watchdog import bound_waits

        func = bound_waits(func, limit_ms)
    return resolve_loaded_addresses(source_lines.add_marks(func))


@tvm.transform.module_pass(opt_level=0, name="tirx_sync.Pipeline")
class _Pass:
    def __init__(self, stock: tvm.transform.Pass, check: Check) -> None:
        self.stock = stock
        self.check = check

    def transform_module(self, mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        hosts = {}
        for name, func in mod.functions_items():
            if not isinstance(func, tirx.PrimFunc):
                continue
            if not (prepared := _prepare(func, self.check)).same_as(func):
                mod = mod.clone()
                mod[name] = prepared
            hosts[str(func.attrs.get("global_symbol", name.name_hint))] = prepared
        return tensor_maps.clear_bit_85(kernel_attributes.apply(self.stock(mod), hosts))


class _Pipeline(_Pass):
    def __call__(self, mod: tvm.IRModule) -> tvm.IRModule:
        # Called through C++ like other passes, it would turn a SyncError into a RuntimeError.
        return self.transform_module(mod, None)


def install(check: Check) -> None:
    """Wrap the pipeline. ``check`` sees each kernel that uses the plugin, once it is lowered."""
    stock_factory = PIPELINE_MAP["tirx"]

    def factory(**kwargs: Any) -> tuple[Any, ...]:
        stock, *finalizers = stock_factory(**kwargs)
        return (_Pipeline(stock, check), *finalizers)

    register_tir_pipeline("tirx", factory)
