"""Collectives across the GPUs of one host: checking a call, and picking its kernel."""

from __future__ import annotations

import math
from typing import Any

from .. import _ops
from . import calls, signatures
from .calls import SUMMED, WIDE, Algorithm
from .flat_kernel import flat_kernel
from .rms_norm_kernel import rms_norm_kernel
from .symmetric import SymmetricMemory


def all_reduce(tensor: Any, memory: SymmetricMemory, *, algorithm: Algorithm | None = None) -> None:
    """Start replacing ``tensor`` with its sum over the ranks of ``memory``.

    Every rank makes the same calls in the same order, and gets the same bits. If the ranks differ
    in the call, the size or the dtype, the kernel prints both sides and traps.
    ``tirx_sync.distributed.all_reduce`` does this for a process group.

    Parameters
    ----------
    tensor
        Contiguous, in float32, float16, bfloat16 or, from sm_89, fp8. On the GPU of ``memory``; for
        simulated memory, a NumPy array or a CPU tensor.
    memory
        Of :func:`all_reduce_bytes`, on 2 to 8 ranks. It serves every collective, in any order, and
        nothing else.
    algorithm
        ``"one_shot"``, ``"two_shot"`` or ``"multimem"``. By default, chosen by size and hardware.

    Examples
    --------
    >>> machine = sim.Machine(gpus=4)
    >>> ranks = SymmetricMemory.simulate(machine, all_reduce_bytes(4))
    >>> for array, memory in zip(arrays, ranks):
    ...     all_reduce(array, memory)
    >>> machine.synchronize()
    """
    if _ops.traced(tensor):
        return _ops.call("all_reduce", tensor, memory.name, algorithm=algorithm)
    return _all_reduce(tensor, memory, algorithm=algorithm)


def all_gather(out: Any, tensor: Any, memory: SymmetricMemory) -> None:
    """Start filling ``out`` with every rank's ``tensor``, one after another by rank.

    The rules are those of :func:`all_reduce`, for any dtype. ``out`` has as many times the elements
    of ``tensor`` as there are ranks. ``tensor`` may be this rank's own part of ``out``.

    Examples
    --------
    >>> all_gather(x.new_empty(memory.world, *x.shape), x, memory)
    """
    if _ops.traced(out, tensor):
        return _ops.call("all_gather", out, tensor, memory.name)
    return _all_gather(out, tensor, memory)


def reduce_scatter(out: Any, tensor: Any, memory: SymmetricMemory) -> None:
    """Start filling ``out`` with this rank's part of the sum of every rank's ``tensor``.

    The rules are those of :func:`all_reduce`. ``tensor`` has one part for each rank, one after
    another, each with as many elements as ``out``. ``out`` may be this rank's own part.

    Examples
    --------
    >>> reduce_scatter(x.new_empty(len(x) // memory.world), x, memory)
    """
    if _ops.traced(out, tensor):
        return _ops.call("reduce_scatter", out, tensor, memory.name)
    return _reduce_scatter(out, tensor, memory)


def all_reduce_rms_norm(
    x: Any, residual: Any, weight: Any, memory: SymmetricMemory, *, eps: float = 1e-6
) -> None:
    """Start ``residual += all_reduce(x)`` and then ``x = rms_norm(residual) * weight``, in place.

    The rules are those of :func:`all_reduce`. The sum and the new residual are rounded as those two
    steps would round them. The norm is computed in float32, and rounded once.

    Parameters
    ----------
    x, residual
        Of one shape, in float32, float16 or bfloat16. The norm is over the last dimension.
    weight
        One element for each of a row's, in the same dtype.
    memory
        As for :func:`all_reduce`.
    eps
        What to add to each row's mean square.

    Examples
    --------
    >>> all_reduce_rms_norm(hidden, residual, layer.norm.weight, memory)
    """
    if _ops.traced(x, residual, weight):
        return _ops.call("all_reduce_rms_norm", x, residual, weight, memory.name, eps=eps)
    return _all_reduce_rms_norm(x, residual, weight, memory, eps=eps)


def check_all_reduce(tensor: Any, *, algorithm: str | None = None) -> str:
    """Each ``check_`` refuses what no group of GPUs could do, and returns the dtype."""
    if algorithm not in (None, "one_shot", "two_shot", "multimem"):
        raise ValueError(
            f"algorithm must be 'one_shot', 'two_shot', 'multimem' or None, got {algorithm!r}"
        )
    return calls.common_dtype(SUMMED, tensor=tensor)


def check_all_gather(out: Any, tensor: Any, world: int | None = None) -> str:
    dtype = calls.common_dtype(signatures.DTYPES, tensor=tensor, out=out)
    _check_parts(world, out=out, tensor=tensor)
    return dtype


def check_reduce_scatter(out: Any, tensor: Any, world: int | None = None) -> str:
    dtype = calls.common_dtype(SUMMED, tensor=tensor, out=out)
    _check_parts(world, tensor=tensor, out=out)
    return dtype


def check_all_reduce_rms_norm(x: Any, residual: Any, weight: Any, *, eps: float = 1e-6) -> str:
    dtype = calls.common_dtype(WIDE, x=x, residual=residual, weight=weight)
    shapes = [tuple(tensor.shape) for tensor in (x, residual, weight)]
    if not shapes[0] or shapes[1:] != [shapes[0], shapes[0][-1:]]:
        raise ValueError(
            "x and residual must be of one shape, and weight of its last dimension, got "
            + ", ".join(map(str, shapes))
        )
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps!r}")
    return dtype


def _check_parts(world: int | None, **whole_and_part: Any) -> None:
    whole, part = whole_and_part
    total, each = (math.prod(tensor.shape) for tensor in whole_and_part.values())
    if world is not None and total != world * each:
        raise ValueError(
            f"on {world} ranks, {whole} must have {world} times the {each} elements of {part}, "
            f"got {total}"
        )


def _all_reduce(tensor: Any, memory: SymmetricMemory, *, algorithm: Any = None) -> None:
    dtype = check_all_reduce(tensor, algorithm=algorithm)
    call = calls.Call("all_reduce", memory, dtype)
    data = call.bytes_of("tensor", tensor)
    algorithm = call.choose(data.nbytes, algorithm)
    size = data.nbytes if algorithm == "one_shot" else -(-data.nbytes // (16 * memory.world)) * 16
    kernel = flat_kernel(call.name, dtype, memory.world, algorithm)
    _ops.wrote(tensor)
    call.launch(kernel, algorithm, (1, math.prod(tensor.shape)), data.view, data.view, size)


def _all_gather(out: Any, tensor: Any, memory: SymmetricMemory) -> None:
    call = calls.Call("all_gather", memory, check_all_gather(out, tensor), adds=False)
    check_all_gather(out, tensor, memory.world)
    _launch_on_parts(call, "uint8", out=out, tensor=tensor)


def _reduce_scatter(out: Any, tensor: Any, memory: SymmetricMemory) -> None:
    call = calls.Call("reduce_scatter", memory, check_reduce_scatter(out, tensor))
    check_reduce_scatter(out, tensor, memory.world)
    _launch_on_parts(call, call.dtype, tensor=tensor, out=out)


def _launch_on_parts(call: calls.Call, dtype: str, **whole_and_part: Any) -> None:
    whole, part = (call.bytes_of(*item) for item in whole_and_part.items())
    if whole.overlaps(part) and part.address != whole.address + call.memory.rank * part.nbytes:
        raise ValueError("{1} must be apart from {0}, or this rank's part".format(*whole_and_part))
    algorithm = call.choose(part.nbytes)
    kernel = flat_kernel(call.name, dtype, call.memory.world, algorithm)
    length = math.prod(whole_and_part["tensor"].shape)
    _ops.wrote(whole_and_part["out"])
    call.launch(kernel, algorithm, (1, length), whole.view, part.view, part.nbytes)


def _all_reduce_rms_norm(
    x: Any, residual: Any, weight: Any, memory: SymmetricMemory, *, eps: float = 1e-6
) -> None:
    dtype = check_all_reduce_rms_norm(x, residual, weight, eps=eps)
    call = calls.Call("all_reduce_rms_norm", memory, dtype)
    data = [call.bytes_of(*item) for item in (("x", x), ("residual", residual), ("weight", weight))]
    if any(data[i].overlaps(data[i - 1]) for i in range(3)):
        raise ValueError("x, residual and weight must not overlap")
    row_fits = data[2].nbytes <= 16 * call.room
    algorithm = call.choose(data[0].nbytes) if row_fits else "one_shot"
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    kernel = rms_norm_kernel(dtype, memory.world, algorithm)
    _ops.wrote(x, residual)
    call.launch(kernel, algorithm, shape, *(each.view for each in data), float(eps))


calls.define(
    "all_reduce",
    "(Tensor(a!) tensor, str group, *, str? algorithm=None) -> ()",
    _all_reduce,
    check_all_reduce,
)
calls.define(
    "all_gather", "(Tensor(a!) out, Tensor tensor, str group) -> ()", _all_gather, check_all_gather
)
calls.define(
    "reduce_scatter",
    "(Tensor(a!) out, Tensor tensor, str group) -> ()",
    _reduce_scatter,
    check_reduce_scatter,
)
calls.define(
    "all_reduce_rms_norm",
    "(Tensor(a!) x, Tensor(b!) residual, Tensor weight, str group, *, float eps=1e-06) -> ()",
    _all_reduce_rms_norm,
    check_all_reduce_rms_norm,
)
