"""The words for each kind of finding and note that the core reports.

A kind is ``rule`` or ``rule/variant``, and rules.py gives the rule's severity. A text names the
finding's fields, and the spellings of languages.py, as ``{name}``. A part in square brackets is
left out if a field in it is absent. A kind that is not listed has ``USUAL`` and its rule's fix.
"""

from __future__ import annotations

from typing import NamedTuple


class Words(NamedTuple):
    """An empty ``fix`` stands for the rule's own."""

    message: str
    fix: str = ""


USUAL = "[{opcode} by {thread}: ]{detail}"

# For two accesses that conflict, the message is the reason that follows one of these.
CONFLICT = (
    "{access} {verb} {place}, which {other} {other_verb}: "
    "[they are of different launches ({kernel} and {other_kernel}), and ]"
)
# A note has no threads and no addresses, so that every schedule gives the same one.
CONFLICT_NOTE = "{line}: {opcode} conflicts with {other_opcode} at {other_line}: "
STALE_READ = "{access} read an old value of {place}, missing {other}: "
LATE_STORE = "{access} wrote {place}, and was overwritten by the earlier {other}: "

# What mends a race, by the `span` or `gap` that the missing edge must cross.
ORDER = {
    "warp": "Put {warp_barrier} between them.",
    "cta": "Put {cta_barrier} between them.[ {between_roles}]",
    "store": "Let one thread store there, or give each thread an element of its own.",
    "cluster": "Put {cluster_barrier} between them, or a release that the other CTA acquires.",
    "grid": "No barrier joins two blocks. Give each its own elements, use an atomic, or signal "
    "with {release} and wait with {acquire}.",
}
BETWEEN_ROLES = "Where only some warps come by, use a named barrier or an mbarrier."

_LEAD = "[edges lead from the earlier one to {reached}; then ]"
_SIGNAL = "Signal with {release}, or put a release fence ({fence}) before the signal."
_WIDEN = "Give the signal and the wait the scope {needed}."
_AWAIT = "Wait for the asynchronous work, on its mbarrier or its group, and then synchronize."
_SAME_WARP = "they are different lanes of a warp, and no bar.warp.sync orders them"
_IN_FLIGHT = "[: the wait at {short_wait} leaves it in flight]"
_UNFINISHED = (
    "the earlier one is asynchronous, and not known to be complete"
    "[ at {wait}, the last wait of {this_thread}]" + _IN_FLIGHT
)
_COMPLETE = "Complete the earlier access first: {tensor_waits}, or a commit that is waited for."
_PROXY = Words(
    "no fence.proxy.async lies between the two proxies",
    "Put {proxy_fence} after the ordinary accesses, before the barrier that hands them over.",
)
_FREED = "the access is not known to be complete before the free"

CONFLICTS = {
    "data-race/no-edge": Words("no barrier, and no release and acquire, orders them", "{order}"),
    "data-race/no-edge-out": Words(
        "no edge leaves the earlier one: its thread has since passed no barrier and released "
        "nothing[, and so the wait at {wait} in {this_thread} does not cover it]",
        "{order}"),
    "data-race/short-chain": Words(
        "edges lead from the earlier one as far as {reached}, and none from there to {this_thread}"
        "[, whose last wait is at {wait}]",
        "{order}"),
    "data-race/same-warp": Words(_SAME_WARP, "{order}"),
    "data-race/replicas": Words(_SAME_WARP, "{order}"),
    "data-race/read-before-shuffle": Words(
        "they are different lanes of a warp, and a shuffle between them orders no memory",
        "{order}"),
    "data-race/no-launch-order": Words(
        "no stream, event or flag orders them",
        "Order the launches by a stream or an event, or hand the data over with a release and an "
        "acquire."),
    "data-race/no-stream-order": Words(
        "they are on different streams, and neither stream waits for the other",
        "Make the later one's stream wait for the other stream, or for an event recorded there."),
    "data-race/no-host-wait": Words(
        "the CPU has not waited for that kernel or non_blocking copy",
        "Synchronize its stream, or an event recorded after it, first."),
    "data-race/reused-memory": Words(
        "the caching allocator reuses freed memory without waiting for other streams",
        "Call record_stream on a tensor that another stream uses, or make the streams wait for "
        "each other before the memory is used again."),
    "data-race/no-grid-wait": Words(
        "the dependent one may start early: no griddepcontrol.wait orders them",
        "Put {grid_wait} before the first access to memory that the launch before uses."),
    "data-race/no-release": Words(
        _LEAD + "the signal at {broken} has no release of scope {needed}", _SIGNAL),
    "data-race/early-fence": Words(
        _LEAD + "the signal at {broken} has no release of scope {needed} for it: its fence comes "
        "too early",
        _SIGNAL),
    "data-race/no-acquire": Words(
        _LEAD + "the wait at {broken} sees the release, but no acquire of scope {needed} follows "
        "it in that thread",
        "Wait with {acquire}, or put an acquire fence ({fence}) after the wait."),
    "data-race/no-fence": Words(
        "no edge orders them",
        "A release and an acquire between them forbid it, and so does {sc_fence} in each of the "
        "two threads, after its store and before its next access."),
    "data-race/unfinished": Words(_UNFINISHED, _AWAIT),
    "data-race/unfinished-source": Words(
        _UNFINISHED,
        "If the copy should see this write, put a barrier before the copy. Otherwise wait for the "
        "copy, with {source_wait} or on its mbarrier, and then synchronize."),
    "data-race/unfinished-store": Words(
        _UNFINISHED,
        "Wait for its group with {store_wait}, and then synchronize. The .read form waits only "
        "until the source has been read."),
    "data-race/issued-first": Words(
        "this one is asynchronous and was issued first, and nothing waits for it in between"
        + _IN_FLIGHT,
        _AWAIT),
    "data-race/tmem": Words(
        "no barrier or mbarrier orders them",
        "Complete the earlier access, and then hand the columns over by a barrier or an mbarrier."),
    "data-race/exit": Words(
        "only a thread's exit, in place of its arrival at a barrier, orders them"),
    "data-race/relayed-fence": Words(
        "only a fence.sc in another thread than the one that signals or waits orders them"),
    "data-race/same-value": Words(
        "nothing orders them, but both write the same value",
        "Let one thread write, or order the two writes."),
    "data-race/same-reduction": Words(
        "nothing orders them, but both write the result of one reduction, apart from its rounding"),
    "data-race/unused-value": Words(
        "nothing orders them, but no store depends on the value that this thread loads"),
    "data-race/bulk-reduction": Words("both are atomic, but they are in different proxies"),
    "data-race/converged-warp": Words(
        "only the convergence of a warp, with no bar.warp.sync, orders them"),
    "data-race/map-in-use": Words(
        "a wait for a bulk group lies between them, but a load is in no such group",
        "Wait on the load's mbarrier before rewriting its map, or alternate between two maps."),
    "narrow-scope/release": Words(
        _LEAD + "the signal at {broken} has no release of scope {needed}", _WIDEN),
    "narrow-scope/acquire": Words(
        _LEAD + "the wait at {broken} acquires with scope {scope}, and needs {needed}", _WIDEN),
    "narrow-scope/both": Words(
        "their scopes are {scope} and {other_scope}, and both must be at least {needed}", _WIDEN),
    "narrow-scope/arrival": Words(
        "only an arrival or a wait that is relaxed, or has too narrow a scope, orders them"),
    "mixed-size": Words(
        "accesses of {size} and {other_size} bytes do not synchronize",
        "Access a flag with one size everywhere."),
    "mixed-size/packed": Words("they cover the same bytes with elements of different sizes"),
    "mixed-size/atomics": Words(
        "they are atomic with each other, but differ in size and so do not synchronize"),
    "proxy-fence/async": _PROXY,
    "proxy-fence/after-setup": _PROXY,
    "proxy-fence/after-address": _PROXY,
    "proxy-fence/map-not-released": Words(
        "no fence.proxy.tensormap releases the write",
        "Put fence.proxy.tensormap::generic.release after the writes to the map, and its .acquire "
        "form before the copy."),
    "alias-fence": Words(
        "no fence.proxy.alias lies between the multicast address and the ordinary one",
        "Put {alias_fence} between them."),
    "non-coherent-load": Words(
        "a non-coherent load needs memory that nothing writes during its launch",
        "Use a coherent load: {coherent_load}."),
    "tcgen05-fence/before": Words(
        "no tcgen05.fence::before_thread_sync follows the earlier one",
        "Put {fence_before} before the barrier or arrival."),
    "tcgen05-fence/after": Words(
        "no tcgen05.fence::after_thread_sync follows the wait between them",
        "Put {fence_after} after the barrier or wait."),
    "tcgen05-wait/unfinished": Words("no {wait} completes the earlier one first", _COMPLETE),
    "tcgen05-wait/result-used": Words(
        "no tcgen05.wait::ld completes the earlier one, and the use of its result orders no memory "
        "access",
        _COMPLETE),
    "tcgen05-wait/not-pipelined": Words(
        "they are not a pair that runs in the order of issue, and no wait for a tcgen05.commit "
        "lies between them",
        _COMPLETE),
    "tmem-free-under-access/unordered": Words(
        _FREED,
        "Let every warp of the CTA or pair wait for its accesses and pass a barrier before "
        "dealloc."),
    "tmem-free-under-access/peer": Words(
        _FREED, "Put {cluster_barrier} before the pair's dealloc."),
    "tmem-address-race": Words(
        "no barrier lies between them",
        "Put a barrier between tcgen05.alloc and other warps' use of its word: a cluster barrier, "
        "for a pair."),
    "lost-signal": Words(
        "nothing orders them, so the store can erase the signal",
        "Order the reset before the peer can signal, or count upwards and never reset."),
    "overtaken-wait": Words(
        "that loop waits for one value, which can be gone before it looks",
        "Wait for at least the value, or let the writer wait for the waiter."),
}  # fmt: skip

_PHASES = "Let the producer wait until every waiter has seen a phase, and let waiters skip none."
_SKIPPED = " phase {skipped}, which {other} completed: a parity cannot tell phases two apart"
_MAP = "{access} uses the tensor map at {place}, which has been rewritten "
_UNACQUIRED = ": no fence.proxy.tensormap in this CTA has acquired it since"
_ACQUIRE_MAP = (
    "Put fence.proxy.tensormap::generic.acquire on the map before the copy, in each CTA that uses "
    "it."
)
_STUCK = "Find the arrival or store that each wait lacks: check counts, phases and guards."
_WHOLE_WARPGROUP = "Guard it by the warpgroup's index alone, so that all 128 threads run it."

FINDINGS = {
    "poison-read": Words(
        "{access} reads {place}, which nothing has written",
        "Write the memory first, or wait for the work that writes it. If these bytes are a "
        "struct's padding, copy its members one by one, or clear the struct first."),
    "data-race/mbarrier-in-use": Words(
        "{access} writes {place}, which {other} uses as an mbarrier: no barrier orders them",
        "Put a barrier between every thread's last use of the mbarrier and its reuse."),
    "named-barrier-double-arrival": Words(
        "{access} arrives on barrier {id} in no order with {other} in the round before: a warp can "
        "be counted twice in one round, in place of another"),
    "named-barrier-count/shared-id": Words(
        USUAL, "Give barriers that are in use at the same time different ids. The warps of one "
        "barrier must all give the same count, or all give none."),
    "mbarrier-init-race": Words(
        "{access} uses {place}, which {other} initializes: no barrier lies between them",
        "Put {cta_barrier} between mbarrier.init and the first use, or {cluster_barrier} if other "
        "CTAs use it."),
    "mbarrier-init-fence": Words(
        "{access} uses {place}, which {other} initializes: only relaxed signals lie between them",
        "Put fence.mbarrier_init after the init, or arrive on the cluster barrier with .release."),
    "mbarrier-overwritten/read": Words(
        "{access} reads {place}, which {other} has overwritten with an mbarrier"),
    "mbarrier-space": Words(USUAL, "Keep the mbarrier in shared memory."),
    "mbarrier-space/receiver": Words(
        USUAL,
        "Signal an mbarrier of the CTA that receives the data, or its peer's with cta_group::2."),
    "mbarrier-surplus-arrival/one-instruction": Words(
        "{access} arrives on {place} after lanes {lanes} of the same instruction completed its "
        "phase: the barrier expects {count}",
        "Arrive from one elected thread, or count every thread in mbarrier.init."),
    "mbarrier-surplus-arrival/either-phase": Words(
        "{access} signals {place}, which expects {count} per phase, in no order with {other}, "
        "which completed the phase before: either can count toward either phase",
        "Match the count and the expected bytes to the arrivals, and start a phase only after the "
        "last has been waited for."),
    "mbarrier-missed-phase/lapped": Words(
        "{access} waits on {place}, and {other} completes the next phase in no order with that "
        "wait: the waiter can be lapped",
        _PHASES),
    "mbarrier-missed-phase/skipped": Words(
        "{access} passes phase {phase} of {place}, but this warp never saw" + _SKIPPED, _PHASES),
    "mbarrier-missed-phase/unwaited": Words(
        "{access} passes phase {phase} of {place}, but no wait saw" + _SKIPPED, _PHASES),
    "proxy-fence/map-not-acquired": Words(_MAP + "during this launch" + _UNACQUIRED, _ACQUIRE_MAP),
    "proxy-fence/map-of-earlier-launch": Words(
        _MAP + "since an earlier launch used it" + _UNACQUIRED, _ACQUIRE_MAP),
    "exited-cta": Words(
        USUAL, "End the kernel with {cluster_barrier}, or let the block wait for this access."),
    "exited-cta/remote-access": Words(
        "{access} targets the memory of {target}, and nothing keeps that CTA from exiting first",
        "End the kernel with {cluster_barrier}, or wait for every remote arrival."),
    "exited-cta/bulk-store": Words(
        "{access} reads shared memory, and nothing keeps its CTA from exiting first",
        "Put {last_wait} before the exit."),
    "cta-pair-cluster": Words(USUAL, "Launch the kernel in clusters of an even size."),
    "tmem-free-before-peer/unordered": Words(
        "{access} frees the pair's columns in no order with {other}",
        "Put {cluster_barrier} between the pair's alloc and its dealloc."),
    "tmem-address-race/peer-not-started": Words(
        "{access} allocates for the pair, and nothing shows that {target} has started",
        "Put {cluster_barrier} before the pair's first tcgen05.alloc."),
    "tmem-free-size/exclusive": Words(
        USUAL, "Give .exclusive to both tcgen05.alloc and tcgen05.dealloc, or to neither."),
    "out-of-bounds": Words(USUAL, "Check the index, and guard the threads that have no element."),
    "out-of-bounds/extent": Words(
        USUAL, "Check the index, or declare the buffer with its full size."),
    "out-of-bounds/freed": Words(
        USUAL, "Keep the memory for as long as a launch, a graph or a table of pointers uses it."),
    "out-of-bounds/tmem": Words(
        USUAL, "Allocate more columns, and offset the address that tcgen05.alloc wrote."),
    "multimem-address/ordinary": Words(
        USUAL, "Pass the multicast address of the buffer, not one GPU's own."),
    "multimem-address/multicast": Words(
        USUAL, "Use a multimem instruction, or one GPU's own address."),
    "partial-warp/warpgroup": Words(USUAL, _WHOLE_WARPGROUP),
    "partial-warp/block": Words(USUAL, "Run it in warps 4n to 4n + 3 of the block."),
    "mma-descriptor/divergent": Words(
        USUAL,
        "Give every thread of the warpgroup the same descriptor: each warp finds its own rows."),
    "mma-descriptor/scale-d": Words(USUAL, "Give every thread of the warpgroup the same scale-d."),
    "tensor-map/space": Words(
        USUAL, "Keep it in a __grid_constant__ parameter, or in global or constant memory."),
    "swizzle-alignment": Words(USUAL, "Align the tile to {alignment} bytes."),
    "swizzle-mismatch": Words(
        "{access} reads {place} with {swizzle}, but the TMA load at {other_line} wrote it with "
        "{other_swizzle}"),
    "deadlock/registers": Words(
        "deadlock in {kernel}:{waiters}",
        "Ask for no more registers than the other warps give up with setmaxnreg.dec."),
    "deadlock": Words("deadlock in {kernel}:{waiters}", _STUCK),
    "deadlock/no-room": Words(
        "deadlock in {kernel}, where {unstarted} blocks[ of a launch of {other_kernel}] cannot "
        "start until one of the {resident} resident ones exits:{waiters}",
        _STUCK + " Blocks start in any order, so one may wait for another only if both are "
        "resident."),
    "step-limit": Words(
        "the run passed its limit of {limit} steps[:{waiters}]",
        "Look for a loop that never ends, or raise max_steps."),
    "memory-limit": Words(
        USUAL,
        "Raise max_memory, lower resident_ctas, synchronize between launches, pass detect=False, "
        "or shrink the problem."),
    "memory-limit/host": Words("the host is out of memory"),
    "invalid-launch/seed": Words(USUAL, "Replay it with the same arguments, options and release."),
}  # fmt: skip


class Cause(NamedTuple):
    """What src/analysis/race/report/causes.h finds. It is put before a finding of ``rule``."""

    rule: str
    message: str
    fix: str


_TRACK_PHASE = "Wait for parity 0 on the first lap of a full barrier, and flip it after each lap."
_MATCH_COUNT = (
    "Initialize the mbarrier with the number of arrivals in a phase, or change who arrives."
)

CAUSES = {
    "cause/bytes": Cause(
        "mbarrier-surplus-arrival",
        "{line} expects {expected} bytes in phase {phase} of {place}, but its copies bring "
        "{bytes}[ ({sources})]",
        "Expect the sum of the copies that signal this mbarrier, those of other CTAs included."),
    "cause/count": Cause(
        "mbarrier-surplus-arrival",
        "{place} has a count of {count}, but {arrivals} arrive in its phase {phase} ({sources})",
        _MATCH_COUNT),
    "cause/low-count": Cause(
        "mbarrier-surplus-arrival",
        "{place} has a count of {count}, and its phase {phase} completed before some warps that "
        "arrive at {line} had done so",
        _MATCH_COUNT),
    "cause/repeated-wait": Cause(
        "data-race",
        "the wait at {line} passes parity {parity} of {place} a second time, in the same phase",
        "Wait on each stage in turn, and flip the parity after each lap of the ring."),
    "cause/fresh-wait": Cause(
        "data-race",
        "the wait at {line} passes at once, since no phase of {place} has completed and its parity "
        "is 1",
        _TRACK_PHASE),
    "cause/missing-wait": Cause(
        "data-race",
        "no thread waits on {place}, on which {line} arrives",
        "Wait on that mbarrier before using the memory that it guards."),
    "cause/runs-ahead": Cause(
        "mbarrier-surplus-arrival",
        "the warp that arrives at {line} never waits, and no thread has waited on {unused}",
        "Before filling a stage again, wait until its consumers have released it."),
    "cause/early-signal": Cause(
        "data-race",
        "the arrival on {place} at {line} comes before the access is complete, and lets the wait "
        "at {wait} pass",
        "Arrive only after the wait or the commit that covers the access, on its own stage."),
    "cause/late-access": Cause(
        "data-race",
        "the arrival on {place} at {line} comes before the access, and lets the wait at {wait} "
        "pass",
        "Arrive after the last access to the stage, and wait again before the next."),
    "cause/unseen-phase": Cause(
        "deadlock",
        "the wait at {line} is for parity {parity} of {place}, but its warp has never waited for "
        "phase {phase}, which is complete",
        _TRACK_PHASE),
    "cause/first-wait": Cause(
        "deadlock",
        "the first wait of the producer, at {line}, is for parity 0 of {place}, on which nothing "
        "can have arrived",
        "Start a producer with parity 1, which a new mbarrier passes at once. If this wait is for "
        "data, keep its parity, and add the copy or the arrival that it lacks."),
    "cause/no-signal": Cause(
        "deadlock",
        "nothing has ever arrived on {place} (awaited at {line})[ or {others}]",
        "Add the arrival or the commit that the wait lacks, or check its guard and its mbarrier."),
}  # fmt: skip

# Each tells of something that a run could not see, so no proof survives it.
NOTES = {
    "note/extent-not-enforced": "{line}: the extent of {buffer} was not enforced, since {reason}",
    "note/more-lines": "more lines break the rule {rule} than the {listed} that are listed",
    "note/early-trigger": "in {name}, a warp runs griddepcontrol.launch_dependents with no "
    "griddepcontrol.wait before it. In this schedule the next launch began only after another "
    "warp's wait, so its races with the launch two before it were not seen",
    "note/execution-order-unknown": "some warps use the results of relaxed atomics whose lanes go "
    "to many places; those warps were not checked for lapped phases, surplus arrivals, lost "
    "signals or early exits",
}

# A proof survives a finding of these rules, as a warning or ignored: the search tries every
# outcome that they allow. For an idiom, src/base/policy.h decides.
SEARCHED = frozenset(
    "divergent-barrier lost-signal mbarrier-init-fence mbarrier-missed-phase overtaken-wait "
    "swizzle-alignment swizzle-mismatch tma-ragged-store tmem-address-race tmem-growing-size "
    "tmem-lane".split()
)

# Errors in hand-written code that are idioms where Triton's compiler chose the lanes, scopes and
# fences. By the field `pattern` or else the kind, and the earlier instruction: who has the idiom.
LOWERINGS = {
    ("data-race/read-before-shuffle", "ld"): "Triton's reductions within one warp",
    ("data-race/replicas", "ld"): "Triton's replicas of an element within one warp",
    ("data-race/replicas", "st"): "Triton's replicas of an element within one warp",
    ("load-has-run", "ld"): "Gluon's arrivals on another CTA's mbarrier",
    ("proxy-fence/async", "tensormap"): "Triton's reuse of the memory in which it made a map",
}
