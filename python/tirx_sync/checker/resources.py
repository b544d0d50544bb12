"""Rules on what a block may take of its SM."""

from __future__ import annotations

from collections.abc import Iterator

from .outline.model import Kernel, Kind, whole_warps
from .rule import Fault, rule

_WARPGROUP = 128
_REGISTER_STEP = 8


@rule("shared-memory-limit")
def too_much_shared_memory(kernel: Kernel) -> Iterator[Fault]:
    if kernel.arch is None:
        return
    shared, limit = kernel.shared, kernel.arch.chip.shared_per_block
    # Dynamic shared memory starts after static, at its own alignment.
    static = -(-sum(shared.static.values()) // shared.dynamic_alignment) * shared.dynamic_alignment
    if shared.dynamic and static + shared.dynamic > limit:
        parts = f" ({shared.dynamic} dynamic, {static} static)" if static else ""
        needs = f"{static + shared.dynamic} bytes of shared memory{parts}"
        message = f"a block needs {needs}, and {kernel.arch} allows {limit}"
        if may_fit := static + shared.dynamic <= kernel.arch.chip.oversized_shared:
            message += " unless the launch allows oversized shared memory"
        yield Fault(shared, message, downgraded=may_fit)


@rule("setmaxnreg", fix="Lower a count, so that the threads' registers fit together.")
def too_many_registers(kernel: Kernel) -> Iterator[Fault]:
    """A warning, since a warpgroup that exits gives its registers back."""
    ops = [op for op in kernel.ops(Kind.SET_REGISTERS) if op.exact and op.number("registers")]
    threads = [whole_warps(op.threads) for op in ops]
    if not (kernel.arch and kernel.block and ops) or sum(threads) != whole_warps(kernel.threads):
        return  # Only if each warp sets its count once is the sum known.
    counts = [op.number("registers") or 0 for op in ops]
    wanted = sum(count * each.bit_count() for count, each in zip(counts, threads, strict=True))
    at_entry = kernel.arch.chip.registers_per_sm // (-(-kernel.block // _WARPGROUP) * _WARPGROUP)
    pool = at_entry // _REGISTER_STEP * _REGISTER_STEP * sum(threads).bit_count()
    if wanted > pool:
        message = (
            f"the block's threads ask for {wanted} registers and it has at most {pool}, so "
            "setmaxnreg waits until a warpgroup exits"
        )
        yield Fault(ops[counts.index(max(counts))], message, downgraded=True)
