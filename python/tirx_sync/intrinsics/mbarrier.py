"""``T.ptx.mbarrier``: barriers in shared memory that count arrivals and bytes, phase by phase.

``bar`` points to 8 aligned bytes. ``remote`` names the CTA of the cluster whose barrier at the
same place is meant, and ``pred`` makes a call conditional.
"""

from __future__ import annotations

from typing import Literal

from tvm import tirx

from ..arch import ARRIVAL_COUNTS, BYTE_COUNTS, SM80, SM90
from ..compiler import stock
from ..compiler.expansion import (
    BrokenRule,
    Code,
    Expr,
    asm,
    dotted,
    ptx,
    require,
    scratch,
    spin,
    target,
    when,
)
from ..compiler.operands import Address, address, choice, guard, integer, registers
from ..compiler.registry import intrinsic
from .barrier import CLUSTER_RANKS
from .ordering import reads_shared_data

Space = Literal["shared", "shared::cta", "shared::cluster"]
Scope = Literal["cta", "cluster"]


def barrier_address(bar: Expr, name: str = "bar") -> Address:
    pointer = address(name, bar, "shared", rule="mbarrier-space")
    if pointer.dtype not in (None, "uint64", "int64", "uint8", "int8"):
        raise BrokenRule(f"{name} must point to a uint64, got a pointer to {pointer.dtype}")
    return pointer


def _arrivals(name: str, count: Expr) -> Expr:
    return integer(name, count, "uint32", ARRIVAL_COUNTS, "mbarrier-count")


def _bytes(name: str, count: Expr) -> Expr:
    return integer(name, count, "uint32", BYTE_COUNTS, "mbarrier-count")


def _parity(phase: Expr, dtype: str = "uint32") -> Expr:
    return integer("phase", phase, dtype, (0, 1))


def _ordering(sem: str, scope: str, allowed: tuple[str, ...]) -> str:
    choice("sem", sem, ("", *allowed))
    choice("scope", scope, ("", "cta", "cluster"))
    if bool(sem) != bool(scope):
        raise BrokenRule(f"sem and scope go together, got sem={sem!r} and scope={scope!r}")
    if sem == "relaxed" or scope == "cluster":
        require(SM90, f"sem={sem!r} with scope={scope!r}")
    return dotted(sem, scope)


def _signal(
    opcode: str, bar: Expr, counts: list[Expr], space: str | None, remote: Expr, pred: Expr
) -> Code:
    """An instruction that may act on another CTA's barrier."""
    pointer, code = barrier_address(bar), []
    if space is None:
        space = "shared" if remote is None else "shared::cluster"
    if choice("space", space, ("shared", "shared::cta", "shared::cluster")) == "shared::cluster":
        require(SM90, "another CTA's barrier")
    elif remote is not None:
        raise BrokenRule(f"remote needs space='shared::cluster', got space={space!r}")
    where = pointer.expr
    if remote is not None:
        where, rank = scratch("uint32")[0], integer("remote", remote, "uint32", CLUSTER_RANKS)
        code.append(ptx("mapa.shared::cluster.u32", where, pointer.shared, rank))
    return [code, ptx(dotted(opcode, space, "b64"), where, *counts, pred=guard(pred))]


def _wait(bar: Expr, phase: Expr, scope: str) -> Code:
    pointer, arch = barrier_address(bar), target()
    if choice("scope", scope, ("cta", "cluster")) == "cluster":
        require(SM90, "scope='cluster'")
        reads_shared_data()
        if pointer.is_pointer:
            return stock.mbarrier_wait_acquire_cluster(pointer.expr, _parity(phase, "int32"))
        poll = "try_wait.parity.acquire.cluster"
    elif arch is None or SM90.on(arch):
        return stock.mbarrier_wait(pointer.expr, _parity(phase, "int32"))
    else:
        poll = "test_wait.parity"
    return _poll(poll, pointer, phase)


def _poll(poll: str, pointer: Address, phase: Expr) -> Code:
    done = scratch("uint32")[0]
    attempt = ptx(f"mbarrier.{poll}.shared::cta.b64", done, pointer.expr, _parity(phase))
    return spin(attempt, tirx.EQ(done, tirx.const(0, "uint32")))


@intrinsic("mbarrier.init", needs=SM80)
def init(bar: Expr, thread_count: Expr) -> Code:
    """Start a barrier whose phases each take ``thread_count`` arrivals.

    One thread calls it. Other threads need a CTA or cluster barrier before they use it.

    Examples
    --------
    >>> if tid == 0:
    ...     T.ptx.mbarrier.init(bar.ptr_to([0]), 128)
    >>> T.cuda.cta_sync()
    """
    count = _arrivals("thread_count", thread_count)
    return ptx("mbarrier.init.shared.b64", barrier_address(bar).expr, count)


@intrinsic("mbarrier.inval", needs=SM80)
def inval(bar: Expr) -> Code:
    """End a barrier's life, so that its memory may be used again.

    Examples
    --------
    >>> T.ptx.mbarrier.inval(bar.ptr_to([0]))
    """
    return ptx("mbarrier.inval.shared.b64", barrier_address(bar).expr)


@intrinsic("mbarrier.arrive", needs=SM80)
def arrive(
    bar: Expr,
    *,
    count: Expr = None,
    sem: Literal["", "release", "relaxed"] = "",
    scope: Scope | Literal[""] = "",
    space: Space | None = None,
    remote: Expr = None,
    pred: Expr = None,
) -> Code:
    """Arrive once, or ``count`` times, from each calling thread.

    The default is a release at CTA scope, even on a remote barrier. To publish data to another
    CTA, pass ``sem="release", scope="cluster"``.

    Examples
    --------
    >>> T.ptx.mbarrier.arrive(bar.ptr_to([0]), pred=lane == 0)
    >>> T.ptx.mbarrier.arrive(bar.ptr_to([0]), remote=0, sem="release", scope="cluster")
    """
    counts = [] if count is None else [_arrivals("count", count)]
    if counts:
        require(SM90, "an arrival with a count")
    opcode = dotted("mbarrier.arrive", _ordering(sem, scope, ("release", "relaxed")))
    return _signal(opcode, bar, counts, space, remote, pred)


@intrinsic("mbarrier.arrive.expect_tx", needs=SM90)
def arrive_expect_tx(
    bar: Expr,
    byte_count: Expr,
    *,
    sem: Literal["", "release", "relaxed"] = "",
    scope: Scope | Literal[""] = "",
    space: Space | None = None,
    remote: Expr = None,
    pred: Expr = None,
) -> Code:
    """Make the phase wait for ``byte_count`` more bytes, then arrive once.

    Examples
    --------
    >>> T.ptx.mbarrier.arrive.expect_tx(full.ptr_to([stage]), 16384)
    """
    opcode = dotted("mbarrier.arrive.expect_tx", _ordering(sem, scope, ("release", "relaxed")))
    return _signal(opcode, bar, [_bytes("byte_count", byte_count)], space, remote, pred)


@intrinsic("mbarrier.arrive.no_complete", needs=SM80)
def arrive_no_complete(
    bar: Expr, count: Expr, *, space: Literal["shared", "shared::cta"] = "shared", pred: Expr = None
) -> Code:
    """Arrive ``count`` times, which must not be enough to complete the phase.

    Examples
    --------
    >>> T.ptx.mbarrier.arrive.no_complete(bar.ptr_to([0]), 31)
    """
    choice("space", space, ("shared", "shared::cta"))
    counts = [_arrivals("count", count)]
    return _signal("mbarrier.arrive.noComplete", bar, counts, space, None, pred)


@intrinsic("mbarrier.expect_tx", needs=SM90)
def expect_tx(
    bar: Expr,
    byte_count: Expr,
    *,
    sem: Literal["", "relaxed"] = "",
    scope: Scope | Literal[""] = "",
    space: Space | None = None,
    remote: Expr = None,
    pred: Expr = None,
) -> Code:
    """Make the phase wait for ``byte_count`` more bytes, without arriving.

    Examples
    --------
    >>> T.ptx.mbarrier.expect_tx(full.ptr_to([stage]), 16384)
    """
    opcode = dotted("mbarrier.expect_tx", _ordering(sem, scope, ("relaxed",)))
    return _signal(opcode, bar, [_bytes("byte_count", byte_count)], space, remote, pred)


@intrinsic("mbarrier.complete_tx", needs=SM90)
def complete_tx(
    bar: Expr,
    tx_count: Expr,
    *,
    sem: Literal["relaxed"] = "relaxed",
    scope: Scope = "cluster",
    space: Space = "shared::cluster",
    remote: Expr = None,
    pred: Expr = None,
) -> Code:
    """Count ``tx_count`` bytes as delivered, as a finished copy would. It publishes no data.

    Examples
    --------
    >>> T.ptx.mbarrier.complete_tx(full.ptr_to([stage]), 16384)
    """
    opcode = dotted("mbarrier.complete_tx", _ordering(sem, scope, ("relaxed",)))
    return _signal(opcode, bar, [_bytes("tx_count", tx_count)], space, remote, pred)


@intrinsic("mbarrier.wait", needs=SM80)
def wait(bar: Expr, phase: Expr, pred: Expr = True, *, scope: Scope = "cta") -> Code:
    """Block until the phase of parity ``phase`` is complete, and acquire within ``scope``.

    The first phase has parity 0, so a wait on parity 1 passes on a fresh barrier.

    Examples
    --------
    >>> T.ptx.mbarrier.wait(full.ptr_to([stage]), k // STAGES % 2)
    """
    return when(guard(pred), _wait(bar, phase, scope))


@intrinsic("_mbarrier.wait_relaxed", needs=SM90)
def wait_relaxed(bar: Expr, phase: Expr) -> Code:
    """Block until the phase is complete, at cluster scope, and acquire nothing."""
    return _poll("try_wait.parity.relaxed.cluster", barrier_address(bar), phase)


@intrinsic("mbarrier.try_wait", needs=SM90)
def try_wait(bar: Expr, phase: Expr) -> Code:
    """Repeat PTX's ``try_wait`` until the phase of parity ``phase`` is complete.

    This is TVM 0.26's spelling. Prefer ``mbarrier.wait``.

    Examples
    --------
    >>> T.ptx.mbarrier.try_wait(bar.ptr_to([0]), 0)
    """
    return _wait(bar, phase, "cta")


@intrinsic("mbarrier.try_wait_acquire_cluster", needs=SM90)
def try_wait_acquire_cluster(bar: Expr, phase: Expr) -> Code:
    """As ``try_wait``, and acquire what other CTAs released at cluster scope.

    This is TVM 0.26's spelling. Prefer ``mbarrier.wait(..., scope="cluster")``.

    Examples
    --------
    >>> T.ptx.mbarrier.try_wait_acquire_cluster(bar.ptr_to([0]), 0)
    """
    return _wait(bar, phase, "cluster")


@intrinsic("mbarrier.try_wait_once", needs=SM90)
def try_wait_once(bar: Expr, phase: Expr, ticks: Expr) -> Code:
    """1 if the phase of parity ``phase`` completes within about ``ticks`` ns, else 0.

    Examples
    --------
    >>> ready: T.uint32 = T.ptx.mbarrier.try_wait_once(bar.ptr_to([0]), 0, 1000)
    """
    limit = integer("ticks", ticks, "uint32", range(2**32))
    operands = barrier_address(bar).shared, _parity(phase), limit
    return asm(
        "mbarrier.try_wait.parity.shared::cta.b64", "$, [$], $, $", *operands, returns="bool"
    )


@intrinsic("mbarrier.test_wait", needs=SM80)
def test_wait(
    dst: Expr,
    bar: Expr,
    phase: Expr,
    *,
    sem: Literal["", "acquire", "relaxed"] = "",
    scope: Scope | Literal[""] = "",
) -> Code:
    """Set ``dst`` to 1 if the phase of parity ``phase`` is complete, else to 0. It never blocks.

    Examples
    --------
    >>> ready = T.local_scalar("uint32")
    >>> T.ptx.mbarrier.test_wait(ready, bar.ptr_to([0]), 0)
    """
    done = registers("dst", dst)
    if done.count != 1 or done.dtype not in ("uint32", "int32"):
        raise BrokenRule(f"dst must be one uint32 or int32, got {done}")
    if (ordering := _ordering(sem, scope, ("acquire", "relaxed"))) == "acquire.cluster":
        reads_shared_data()
    opcode = dotted("mbarrier.test_wait.parity", ordering, "shared::cta.b64")
    return ptx(opcode, *done.words("uint32"), barrier_address(bar).expr, _parity(phase))


@intrinsic("mbarrier_test_wait_parity", needs=SM80)
def test_wait_parity(
    barrier: Expr,
    phase: Expr,
    *,
    sem: Literal["", "acquire", "relaxed"] = "",
    scope: Scope | Literal[""] = "",
    space: Literal["shared", "shared::cta"] = "shared::cta",
) -> Code:
    """What ``mbarrier.test_wait`` would leave in its ``dst``, as a uint32 expression.

    This is TVM 0.26's spelling. Prefer ``mbarrier.test_wait``.

    Examples
    --------
    >>> while T.ptx.mbarrier_test_wait_parity(bar.ptr_to([0]), 0) == 0:
    ...     pass
    """
    ordering = _ordering(sem, scope, ("acquire", "relaxed"))
    if sem != "relaxed":
        reads_shared_data()
    choice("space", space, ("shared", "shared::cta"))
    operands = barrier_address(barrier, "barrier").shared, _parity(phase)
    opcode = dotted("mbarrier.test_wait.parity", ordering, space, "b64")
    return asm(opcode, "$, [$], $", *operands, returns="bool")
