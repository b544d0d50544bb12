"""What a rank says of each collective that it calls, so that ranks which disagree trap.

The signature leaves when the kernel starts, beside the first data, from threads that have nothing
else to do then. So it adds no round trip, and no kernel ends before it has seen every rank's.
"""

from __future__ import annotations

from typing import Any

from tvm.script import tirx as T

from ...compiler.expansion import Expr
from ...protocols import Channel, PeerGroup, SymmetricLayout
from ...protocols._build import emit, when

CHANNEL = Channel("int64", lanes=1, count=3, depth=2)

_ON_MATRICES = ("all_reduce_rms_norm", "gemm_all_reduce")
_CALLS = (*_ON_MATRICES, "all_reduce", "all_gather", "reduce_scatter")
_ALGORITHMS = ("one_shot", "two_shot", "multimem")
DTYPES = (
    *("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float64", "bool"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("complex32", "complex64", "complex128", "float4_e2m1fn_x2"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
)


def _table(name: str, words: tuple[str, ...]) -> str:
    entries = ", ".join(f'"{word}"' for word in words)
    return f"__device__ const char tirx_sync_{name}[][{max(map(len, words)) + 1}] = {{{entries}}};"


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
    printf("error: the ranks disagree: rank %d called %s on %lld %s (%s)\\n",
           rank, name, columns, dtype, algorithm);
  }} else if (sms == 0) {{
    printf("error: the ranks disagree: rank %d called %s on %lld x %lld %s (%s)\\n",
           rank, name, rows, columns, dtype, algorithm);
  }} else {{
    printf("error: the ranks disagree: rank %d called %s on %lld x %lld %s (%s, %d SMs)\\n",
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
        with when(T.Or(mine[0] != theirs[0], T.Or(mine[1] != theirs[1], mine[2] != theirs[2]))):
            emit(_describe(rank, mine), _describe(peer, theirs))
            emit(T.cuda.trap_when_assert_failed(False))


def _describe(rank: Expr, words: Any) -> Expr:
    name = "tirx_sync_describe_call"
    return T.cuda.func_call(name, rank, words[0], words[1], words[2], source_code=_REPORT)
