"""What a rank says of each collective that it calls, so that ranks which disagree trap.

The signature leaves when the kernel starts, beside the first data, from threads that have nothing
else to do then. So it adds no round trip, and no kernel ends before it has seen every rank's.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tvm
from tvm.script import tirx as T

from ...compiler.expansion import Expr
from ...protocols import Channel, PeerGroup, SymmetricLayout
from ...protocols._build import emit, when

CHANNEL = Channel("int64", lanes=1, count=3, depth=2)

_ON_MATRICES = ("all_reduce_rms_norm", "gemm_all_reduce")
_CALLS = (*_ON_MATRICES, "all_reduce", "all_gather", "reduce_scatter")
_ALGORITHMS = ("one_shot", "two_shot", "multimem", "backend")
DTYPES = (
    *("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float64", "bool"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("complex32", "complex64", "complex128", "float4_e2m1fn_x2"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
)


def _table(name: str, words: tuple[str, ...]) -> str:
    entries = ", ".join(f'"{word}"' for word in words)
    return f"__device__ const char tirx_sync_{name}[][{max(map(len, words)) + 1}] = {{{entries}}};"


_CALLED = "the ranks disagree: rank %d called %s on"
_REPORT = f"""
{_table("calls", _CALLS)}
{_table("algorithms", _ALGORITHMS)}
{_table("dtypes", DTYPES)}
__noinline__ __device__ void tirx_sync_describe_call(
    int rank, long long kind, long long rows, long long columns) {{
  int call = kind & 255, sms = kind >> 24;
  const char* name = tirx_sync_calls[call];
  const char* dtype = tirx_sync_dtypes[kind >> 8 & 255];
  const char* algorithm = tirx_sync_algorithms[kind >> 16 & 255];
  if (call >= {len(_ON_MATRICES)}) {{
    printf("error: {_CALLED} %lld %s (%s)\\n",
           rank, name, columns, dtype, algorithm);
  }} else if (sms == 0) {{
    printf("error: {_CALLED} %lld x %lld %s (%s)\\n",
           rank, name, rows, columns, dtype, algorithm);
  }} else {{
    printf("error: {_CALLED} %lld x %lld %s (%s, %d SMs)\\n",
           rank, name, rows, columns, dtype, algorithm, sms);
  }}
}}
"""


def encode(
    call: str, dtype: str, algorithm: str, rows: int, columns: int, sms: int = 0
) -> tuple[int, int, int]:
    """The three int64 arguments that every collective's kernel takes, for :func:`compare`."""
    fields = _CALLS.index(call), DTYPES.index(dtype), _ALGORITHMS.index(algorithm), sms
    return sum(field << 8 * i for i, field in enumerate(fields)), rows, columns


def compare(team: PeerGroup, layout: SymmetricLayout, rank: Expr, peer: Expr, *words: Expr) -> None:
    """Swap signatures with ``peer``, and trap if they differ. One thread does so for each peer."""
    with when(T.And(peer < layout.world, peer != rank)):
        mine, theirs = (T.alloc_local((3,), "int64") for _ in range(2))
        for i, word in enumerate(words):
            T.buffer_store(mine, word, [i])
        team.exchange(layout.signatures, 0, peer=peer).all_gather(theirs, mine)
        _trap_if_different(rank, mine, peer, theirs)


@functools.cache
def comparing_kernel() -> tvm.tirx.PrimFunc:
    """Traps if a row of ``gathered``, which has every rank's signature, differs from ``mine``."""

    @T.prim_func
    def compare_calls(
        mine: T.Buffer((3,), "int64", align=8),  # type: ignore[valid-type]
        gathered: T.handle,
        rank: T.int32,
    ) -> None:
        world = T.int32()
        rows = T.match_buffer(gathered, (world, 3), "int64", align=8)
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        theirs = T.alloc_local((3,), "int64")
        for peer in T.serial(tid, world, step=32):
            for i in T.unroll(3):
                theirs[i] = rows[peer, i]
            _trap_if_different(rank, mine, peer, theirs)

    return compare_calls


def raise_if_different(gathered: Sequence[Sequence[int]], rank: int) -> None:
    """What :func:`comparing_kernel` does, on the host."""

    def describe(rank: int) -> str:
        kind, rows, columns = gathered[rank]
        call, dtype, algorithm, _ = kind.to_bytes(4, "little")
        size = f"{rows} x {columns}" if _CALLS[call] in _ON_MATRICES else columns
        return f"{_CALLED % (rank, _CALLS[call])} {size} {DTYPES[dtype]} ({_ALGORITHMS[algorithm]})"

    for peer, theirs in enumerate(gathered):
        if theirs != gathered[rank]:
            raise RuntimeError(f"{describe(rank)}\n{describe(peer)}")


def _trap_if_different(rank: Expr, mine: Any, peer: Expr, theirs: Any) -> None:
    with when(T.Or(mine[0] != theirs[0], T.Or(mine[1] != theirs[1], mine[2] != theirs[2]))):
        emit(_describe(rank, mine), _describe(peer, theirs))
        emit(T.cuda.trap_when_assert_failed(False))


def _describe(rank: Expr, words: Any) -> Expr:
    name = "tirx_sync_describe_call"
    return T.cuda.func_call(name, rank, words[0], words[1], words[2], source_code=_REPORT)
