"""The kernels as ``torch.ops.tirx_sync.*``, for ``torch.compile`` and fake tensors.

A public function goes through its op only while it is traced or differentiated. Any other call
skips the dispatcher.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

try:
    import torch
except ImportError:  # The collectives still simulate on NumPy arrays.
    torch = None

if torch is not None:
    from . import _autograd

    _LIBRARY = torch.library.Library("tirx_sync", "FRAGMENT")
    _PLAIN = (torch.Tensor, torch.nn.Parameter)

_gradients: dict[str, Any] = {}


def traced(*arguments: Any) -> bool:
    """Whether a compiler, a dispatch mode, autograd or a tensor subclass must see a call."""
    if torch is None:
        return False
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    for value in arguments:
        if value is not None and type(value) not in _PLAIN and isinstance(value, torch.Tensor):
            return True
    return _autograd.is_recording(*arguments)


def wrote(*tensors: Any) -> None:
    """Bump the version counters, so that autograd notices if it had saved one of these."""
    for tensor in tensors:
        if torch is not None and isinstance(tensor, torch.Tensor):
            torch._C._increment_version((tensor,))


def differentiate(name: str, run: Callable[[], Any], args: Any, *written: Any) -> Any:
    """``run()``, which autograd sees as the op ``name`` on ``args``. It writes ``written``."""
    if torch is None or not _autograd.is_recording(*args):
        return run()
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    return _autograd.record(name, run, tensors, written, _gradients.get(name))


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(torch.ops.tirx_sync, name).default(*args, **kwargs)


def call_with_out(name: str, args: tuple[Any, ...], out: Any, **kwargs: Any) -> Any:
    """Call one of the two ops of :func:`define_with_out`, and return the result."""
    if out is None:
        return call(name, *args, **kwargs)
    call(f"{name}_out", *args, out, **kwargs)
    return out


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Register an op. ``fake`` checks what it can with no data."""
    if torch is None:
        return
    if schema.endswith("-> ()"):
        run, fake = _without_result(run), _without_result(fake)
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, _autograd_kernel(name), "Autograd")
    torch.library.register_fake(f"tirx_sync::{name}", fake, lib=_LIBRARY)


def define_with_out(
    name: str,
    inputs: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    options: str = "",
    *,
    gradient: _autograd.Gradient,
) -> None:
    """Register ``name``, which returns its result, and ``name_out``, which fills ``out``."""
    _gradients[name] = gradient
    options = options and f", *, {options}"
    define(name, f"({inputs}{options}) -> Tensor", run, fake)
    define(f"{name}_out", f"({inputs}, Tensor(a!) out{options}) -> ()", run, fake)


def _autograd_kernel(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops.tirx_sync, name).default
    written = [i for i, argument in enumerate(op._schema.arguments) if argument.alias_info]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op(*args, **kwargs)

        return differentiate(name, run, args, *(args[i] for i in written))

    return kernel


def _without_result(function: Callable[..., Any]) -> Callable[..., None]:
    def discard(*args: Any, **kwargs: Any) -> None:
        function(*args, **kwargs)

    return discard
