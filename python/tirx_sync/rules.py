"""The catalogue of rules, for the tracer, the checker and the simulator.

``python -m tirx_sync.rules docs/rules.md`` rewrites the manual's tables from it.
"""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .diagnostics import Finding, Location, Severity, SyncError

IGNORE_ATTRIBUTE = "tirx_sync.ignore"


class Rule(NamedTuple):
    """One kind of fault. ``fault`` and ``fix`` are Markdown.

    ``fix`` is empty where only a finding's own message can say what to change.
    """

    name: str
    severity: Severity
    fault: str
    fix: str


def _error(name: str, fault: str, fix: str = "") -> Rule:
    return Rule(name, "error", fault, fix)


def _warning(name: str, fault: str, fix: str = "") -> Rule:
    return Rule(name, "warning", fault, fix)


# Each group is one table of the manual.
_GROUPS = {
    "tensor memory": (
        _error("tmem-columns",
            "A column count that the hardware does not have.",
            "Use 32, 64, 128, 256 or 512 columns."),
        _error("tmem-leak",
            "A block is live at a return or at the end.",
            "Call `tcgen05.dealloc` on every path, loops of no trips and returns included."),
        _error("tmem-free-size",
            "A block is freed with another count.",
            "Free each block with the column count that allocated it."),
        _error("tmem-double-free",
            "A block is freed twice, or where it was not allocated.",
            "Free each block once, under the conditions that allocated it."),
        _error("tmem-overflow",
            "More than 512 columns are live, so `alloc` hangs.",
            "Free a block first, or allocate fewer columns."),
        _warning("tmem-growing-size",
            "A block is larger than an earlier one.",
            "Allocate the largest block first."),
        _error("tmem-alloc-after-relinquish",
            "An allocation follows `relinquish_alloc_permit`.",
            "Relinquish after the last allocation."),
        _error("tmem-partial-warp",
            "Part of a warp runs `alloc`, `dealloc`, `relinquish`, `ld`, `st` or `wait`.",
            "Guard it by the warp's index alone, so that all 32 lanes run it."),
        _error("tmem-no-warp",
            "No warp that reaches an `alloc` meets its condition.",
            "Name a warp that the block has and that reaches this line, as `TmemAllocator`'s "
            "`warp` or in the condition."),
        _error("tmem-every-warp",
            "Several warps run the same `alloc` or `dealloc`.",
            "Let one warp run it: `if warp_id == 0:`."),
        _error("tmem-address-race",
            "Another warp uses the address with no barrier after `alloc`, or a pair's next "
            "`alloc` can overwrite it first. A warning if a pair allocates before the peer is "
            "known to have launched.",
            "Put a CTA barrier between `tcgen05.alloc` and the use of its address. For a pair, "
            "put a cluster barrier before `alloc` too."),
        _error("tmem-free-under-access",
            "No barrier orders `dealloc` after other warps' loads and stores. A warning if only "
            "the other CTA of a pair is unordered.",
            "After the last `tcgen05.wait`, pass a CTA barrier (for a pair, a cluster barrier), "
            "then free."),
        _error("tmem-pair-order",
            "The two CTAs of a pair free their blocks in different orders.",
            "Free the blocks in one order in both CTAs."),
        _error("cta-group-mixed",
            "tcgen05 instructions differ in `cta_group`.",
            "Give every tcgen05 instruction of the kernel the same `cta_group`."),
        _error("cta-pair-cluster",
            "`cta_group` 2 in a cluster of odd size, or in none.",
            "Launch clusters of an even size: `T.cta_id_in_cluster([2])`."),
    ),
    "mbarriers": (
        _error("mbarrier-count",
            "An arrival count outside 1 to 1,048,575, or more bytes than that.",
            "Keep arrival counts within 1..1048575, and byte counts at most that."),
        _error("mbarrier-bytes",
            "A phase expects bytes that its copies, of constant sizes, do not add up to.",
            "Expect the sum of the copies that name this mbarrier, from one thread."),
        _error("mbarrier-space",
            "The mbarrier is in global or local memory.",
            "Allocate the mbarrier with `scope=\"shared\"`."),
        _error("mbarrier-uninitialized",
            "A use with no `init`, before it, or after `inval`.",
            "Run `mbarrier.init` for every stage and on every path, then a barrier, before any "
            "use."),
        _error("mbarrier-init-race",
            "Another thread or CTA uses it with no barrier after `init`.",
            "Put a CTA barrier after `mbarrier.init`. For other CTAs, use `fence.mbarrier_init` "
            "and a cluster barrier."),
        _error("mbarrier-remote-wait",
            "A wait, `init` or `inval` on another CTA's mbarrier.",
            "Let each CTA wait on its own mbarrier, and arrive on it remotely."),
        _error("mbarrier-remote-arrive",
            "The `shared::cta` form of an arrival on another CTA's address.",
            "Use the `shared::cluster` form."),
    ),
    "waits and fences": (
        _error("tcgen05-wait",
            "`ld` or `st` with no wait; `mma`, `cp` or `shift` with no commit, or no wait for "
            "it. A warning for an `ld` whose registers are used before the thread's last "
            "synchronization, since that use waits for them.",
            "Follow `tcgen05.ld` by `wait::ld`, `tcgen05.st` by `wait::st`, and `mma`, `cp` or "
            "`shift` by `tcgen05.commit` and a wait on its mbarrier."),
        _error("proxy-fence",
            "An MMA, `tcgen05.cp` or a bulk copy reads or overwrites shared memory that ordinary "
            "stores wrote, or a copy uses a rewritten tensor map with no `fence.proxy.tensormap`. "
            "A warning after ordinary reads, `cp.async` or `mbarrier.init`, in global memory, and "
            "for a map rewritten between launches.",
            "Let the writing threads run `fence.proxy.async` after their stores and before the "
            "barrier. Release a tensor map after writing it, and acquire it in each CTA."),
        _warning("tcgen05-fence",
            "`ld` follows a commit's wait, or TMEM passes to another thread, with no thread "
            "fence.",
            "Put `tcgen05.fence::before_thread_sync` before the synchronization and "
            "`tcgen05.fence::after_thread_sync` after it."),
        _error("wgmma-fence",
            "No `wgmma.fence` precedes the first `wgmma`, or follows an access to its registers.",
            "Put `wgmma.fence` after the last access to those registers, before the `wgmma`."),
        _error("wgmma-wait",
            "The accumulators or A's registers are touched, or the kernel ends, "
            "while a `wgmma` is in flight.",
            "Call `wgmma.commit_group`, then a `wgmma.wait_group` that covers that group, first."),
        _warning("dependent-launch-wait",
            "A dependent launch uses global memory before `griddepcontrol.wait`.",
            "Wait first. If no earlier launch writes that data, name this rule in the kernel's "
            "`tirx_sync.ignore`."),
    ),
    "barriers and memory": (
        _error("divergent-barrier",
            "Only some threads reach a CTA barrier. Threads that have returned do not count, and "
            "each role may have a barrier of its own.",
            "Move the barrier out of the condition, or use a named barrier with these threads' "
            "count."),
        _error("named-barrier-count",
            "A count that is not whole warps, that the warps disagree on, or that the threads "
            "cannot meet. A warning if they meet it in several arbitrary groups.",
            "Count every thread that syncs or arrives there, in whole warps."),
        _error("named-barrier-id",
            "An id outside 0 to 15.",
            "Use an id from 0 to 15."),
        _error("plain-spin",
            "A loop waits on a plain load, which the compiler may run only once.",
            "Poll with `T.ptx.semaphore.wait`, `T.cuda.wait_until` or `ld.acquire`."),
        _error("misaligned-access",
            "A vector access, an asynchronous copy or an mbarrier is off its alignment. TVM "
            "stores a `T.vectorized` loop as one vector even then.",
            "Align the offset to the access's size, or use a narrower access."),
        _error("shared-memory-limit",
            "Static and dynamic shared memory exceed what the target allows a block.",
            "Use fewer stages or smaller tiles."),
        _warning("too-deep",
            "Nesting beyond Python's recursion limit cut the check short.",
            "Raise the limit with `sys.setrecursionlimit`."),
    ),
    "races and protocols": (
        _error("data-race",
            "Two accesses in no order, one a write. A warning if two kinds of store write one "
            "value.",
            "Add the barrier, release, acquire or wait that the message names."),
        _error("narrow-scope",
            "A flag, fence or arrival whose scope leaves out the other thread.",
            "Use `.cluster` between CTAs of a cluster, `.gpu` between clusters and `.sys` "
            "between GPUs."),
        _error("mixed-size",
            "A flag is written with one size and read with another.",
            "Use one size."),
        _warning("alias-fence",
            "Memory written through a multicast address is used through its own, or the reverse.",
            "Put `T.ptx.fence.proxy_alias()` between them."),
        _error("non-coherent-load",
            "`ld.global.nc` of memory that the launch has written. A warning if the write comes "
            "later.",
            "Use a coherent load, or drop `__restrict__`."),
        _warning("poison-read",
            "A read of memory that nothing wrote.",
            "Write it first, or wait for its writer."),
        _error("lost-signal",
            "A flag is reset in no order with a peer's `red`. A warning for a peer's release "
            "store, and for a relaxed `red` that no thread polls.",
            "Reset it before the peer can signal, or only count upwards."),
        _warning("overtaken-wait",
            "The value that a loop waits to equal can change before the loop sees it.",
            "Wait with `cmp=\"ge\"`."),
        _error("mbarrier-surplus-arrival",
            "More arrivals or bytes than a phase expects, or some that can count toward either "
            "of two phases.",
            "Elect one thread, or raise the count."),
        _error("mbarrier-missed-phase",
            "A waiter can be lapped, or can pass on the phase before last. A warning if no one "
            "waits for a phase.",
            "Let the producer wait for every waiter, and skip no phase."),
        _warning("mbarrier-init-fence",
            "Only a relaxed cluster barrier follows `mbarrier.init`.",
            "Add `fence.mbarrier_init`."),
        _error("named-barrier-double-arrival",
            "A warp's next arrival is in no order with another warp's in the round before, so it "
            "can be counted in that one's place.",
            "Before it arrives again, let it wait for a sign that the round has ended."),
        _error("exited-cta",
            "A CTA can exit before a remote access or arrival lands. A warning for its own TMA "
            "store, and for an arrival on the peer that was in time and precedes its `dealloc`.",
            "End with a cluster barrier, or with `wait_group.read`."),
        _error("tmem-free-before-peer",
            "A pair can free before both CTAs have allocated.",
            "Put a cluster barrier between them."),
        _error("assertion-failed",
            "An assertion fails in the function given to `explore` or `verify`.",
            "Replay its seed."),
        _error("nondeterministic-result",
            "Two schedules leave different bits in an array that `deterministic=` covers.",
            "Replay both seeds. Look for a stale read, or for floats added in the order of "
            "arrival."),
    ),
    "faults of a run": (
        _error("deadlock",
            "No thread can go on.",
            "Check the counts, phases and guards of each wait listed."),
        _error("step-limit",
            "The run passes `max_steps`.",
            "Shrink the problem, or raise the limit."),
        _error("memory-limit",
            "The run passes `max_memory`.",
            "Shrink the problem, or raise the limit."),
        _error("unchecked-launch",
            "A process ends, or a `Machine` is dropped, with launches queued.",
            "Call `synchronize()` first."),
        _error("invalid-ptx",
            "The text is not valid PTX."),
        _error("unsupported",
            "The simulator does not model an instruction or one of its forms."),
        _error("invalid-launch",
            "The launch does not fit the kernel or the GPU."),
        _error("trap",
            "The kernel runs `trap`."),
        _error("assertion",
            "An `assert` fails in the kernel."),
        _error("out-of-bounds",
            "An access outside its buffer.",
            "Correct the index or the pointer."),
        _error("read-only",
            "A write to a read-only buffer.",
            "Write to another buffer, or make this one writable."),
        _error("address-space",
            "An access to memory of the wrong kind.",
            "Use the instruction's form for that memory."),
        _error("remote-address",
            "A `shared::cta` form on another CTA's address.",
            "Use the `shared::cluster` form."),
        _error("multimem-address",
            "`multimem` on an ordinary address, or the reverse.",
            "Give multicast addresses to `multimem` alone."),
        _error("partial-warp",
            "Part of a warp runs a matrix instruction, or part of a warpgroup runs `wgmma` or "
            "`setmaxnreg`.",
            "Guard it by the warp's index alone, so that all 32 lanes run it."),
        _error("wmma-divergent-operand",
            "Lanes give `wmma.load` or `wmma.store` different addresses or strides.",
            "Give the whole warp the address of the matrix's first element."),
        _error("member-mask",
            "A thread is not in its own member mask.",
            "Name every lane that takes part."),
        _error("mbarrier-reinit",
            "An `init` hits a live mbarrier.",
            "Invalidate it first."),
        _error("mbarrier-overwritten",
            "An mbarrier is used after an ordinary store to it, or an ordinary load reads a live "
            "one.",
            "Give the mbarrier 8 bytes that no other buffer overlaps."),
        _error("cluster-barrier-order",
            "A thread arrives twice with no wait.",
            "Follow each `arrive` by one `wait`."),
        _error("setmaxnreg",
            "A register count that the warp cannot move to. A warning if the warps of a warpgroup "
            "give different counts.",
            "Lower the count with `.dec` and raise it with `.inc`, alike in the whole warpgroup."),
        _error("cancel-after-refusal",
            "`try_cancel` follows a refusal that the CTA has seen.",
            "Leave the loop at the first request that fails."),
        _error("tmem-lane",
            "TMEM lanes outside the warp's quarter, or an MMA operand at the wrong lane.",
            "Warp `w` starts at lane `32 * (w % 4)`."),
        _error("tmem-divergent-operand",
            "Lanes give a tcgen05 instruction different addresses or counts.",
            "Compute them per warp."),
        _error("cta-pair-exited",
            "The pair's other CTA has exited.",
            "End with a cluster barrier."),
        _error("mma-descriptor",
            "An MMA's descriptor has a field that the hardware does not accept."),
        _error("mma-metadata",
            "A sparse MMA's metadata is not valid."),
        _error("tensor-map",
            "A tensor map has a field that the hardware does not accept."),
        _error("multicast-mask",
            "A multicast mask that the cluster cannot serve."),
        _warning("swizzle-alignment",
            "A swizzled tile starts off its pattern's boundary.",
            "Align the tile as the message says."),
        _warning("swizzle-mismatch",
            "A matrix descriptor has another swizzle than the TMA load that wrote its tile.",
            "Give the tensor map and the descriptor one swizzle."),
        _warning("tma-ragged-store",
            "A TMA store also writes the bytes after each row.",
            "Make the innermost size a multiple of 16 bytes."),
        _warning("argument-type",
            "A scalar argument has a type that TVM cannot pass to a kernel on a GPU.",
            "Make it an int32, uint32, int64, float32 or float64."),
    ),
    "tracing and compiling": (
        _error("bad-argument",
            "A value, type or option that the call does not take."),
        _error("unsupported-target",
            "The target lacks the instruction. Raised once the target is known."),
        _error("mma-shape",
            "M, N or K does not exist for this kind of MMA."),
        _error("mbarrier-index",
            "An index outside a batch of `MBarriers`, or none.",
            "Choose one of the batch: `bars[i]`."),
        _error("tmem-use-after-free",
            "A `TmemAllocator` block is used after `free`.",
            "Free it after its last use."),
        _error("grid-barrier-order",
            "`GridBarrier.arrive` and `wait` do not alternate.",
            "Follow each `arrive` by one `wait`."),
        _error("pipeline-order",
            "A call of a `Pipeline` or a `StoreRing` is out of turn, or is missing.",
            "Follow each `acquire` by `commit` and each `wait` by `release`. End wgmma with "
            "`drain`, and the producer with `tail`."),
        _warning("state-overlap",
            "A buffer in symmetric memory covers a `PeerGroup`'s state.",
            "Start it after `PeerGroup.state_bytes(world, slots)`, or use a `SymmetricLayout`."),
        _error("tma-device-pointer",
            "A TMA copy names a buffer whose address the kernel computes, such as a peer's.",
            "Pass that buffer to the kernel as an argument. `SymmetricMemory.view(region, rank)` "
            "gives a peer's as a tensor."),
        _error("tvmscript",
            "TVM's parser refuses the file. Only the command line reports it this way."),
        _error("nvrtc",
            "NVRTC refuses the generated CUDA."),
        _error("ptxas",
            "ptxas refuses the PTX."),
    ),
    "advice of ptxas": (
        _warning("wgmma-serialized",
            "ptxas waits for each `wgmma` before the next, so that none overlap.",
            "Remove calls such as `printf`, and touch an MMA's registers only after "
            "`wgmma.wait_group`."),
        _warning("wgmma-wait-injected",
            "ptxas adds a wait or a fence for the registers of a `wgmma`.",
            "Write `wgmma.fence` before the MMAs, and `wgmma.wait_group` before their result is "
            "used."),
        _warning("setmaxnreg-ignored",
            "ptxas drops `setmaxnreg`.",
            "Use `T.ptx.setmaxnreg(inc, count)` in a block of constant size, with a count that "
            "its code fits in."),
        _warning("register-spill",
            "Registers are spilled to local memory.",
            "Use smaller tiles or fewer threads, or raise the count of `setmaxnreg`."),
        _warning("ptxas-advice",
            "Any other warning or advice."),
    ),
}  # fmt: skip

RULES = {rule.name: rule for group in _GROUPS.values() for rule in group}
"""Every rule, by its name."""


def finding(
    name: str,
    message: str,
    location: Location | None = None,
    *,
    fix: str = "",
    downgraded: bool = False,
    seed: int | None = None,
) -> Finding:
    """A finding of the rule ``name``, with the rule's severity.

    Parameters
    ----------
    name, message, location, seed
        As in :class:`Finding`.
    fix
        What to change, where that is more specific than the rule's own fix.
    downgraded
        Make it a warning, as for an idiom that production kernels rely on.
    """
    rule = RULES[name]
    severity = "warning" if downgraded else rule.severity
    return Finding(name, severity, message, location, fix or rule.fix.replace("`", ""), seed)


def validate(
    names: str | Iterable[str] | None, what: str = "ignore", location: Location | None = None
) -> frozenset[str]:
    """The rules that a user named: one, several or none.

    Raises
    ------
    SyncError
        If one is not a rule. The message calls the argument ``what``.
    """
    if names is None:
        return frozenset()
    one = isinstance(names, str | bytes) or not isinstance(names, Iterable)
    given = [names] if one else list(names)
    for name in given:
        if not isinstance(name, str) or name not in RULES:
            close = difflib.get_close_matches(str(name).lower(), RULES, n=3)
            fix = f"choose from {', '.join(close or sorted(RULES))}"
            message = f"{what} names {name!r}, which is not a rule"
            raise SyncError(finding("bad-argument", message, location, fix=fix))
    return frozenset(map(str, given))


def ignored_by(func: Any, location: Location | None = None) -> frozenset[str]:
    """The rules that the ``tirx_sync.ignore`` attribute of a ``PrimFunc`` names."""
    given = func.attrs.get(IGNORE_ATTRIBUTE, ())
    given = getattr(given, "value", given)
    if not isinstance(given, str) and hasattr(given, "__iter__"):
        given = [getattr(name, "value", name) for name in given]
    return validate(given, IGNORE_ATTRIBUTE, location)


def with_current_tables(manual: str) -> str:
    """``manual`` with the table under each ``<!-- rules: GROUP -->`` line written afresh."""

    def table(marker: re.Match[str]) -> str:
        rows = [marker[1], "| Rule | Fault | Fix |", "|---|---|---|"]
        for name, severity, fault, fix in _GROUPS[marker[2]]:
            fault = f"Warning. {fault}" if severity == "warning" else fault
            rows.append(f"| `{name}` | {fault} | {fix or 'See the message.'} |")
        return "\n".join(rows) + "\n"

    return re.sub(r"(<!-- rules: (.*) -->)\n(?:\|.*\n)*", table, manual)


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(with_current_tables(page.read_text("utf-8")), "utf-8")
