"""Every multimem form that ptxas takes, on simulated GPUs, against NumPy."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

from differential.harness import expand
from differential.operands import width
from support import ptxas
from tirx_sync import SyncError, sim

GPUS, THREADS = 3, 32
DTYPES = {
    **{"b32": "u4", "u32": "u4", "s32": "i4", "b64": "u8", "u64": "u8", "s64": "i8"},
    **{"f16": "f2", "f32": "f4", "f64": "f8", "bf16": ml_dtypes.bfloat16},
    **{"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2},
}
OPS = {"add": np.add, "min": np.minimum, "max": np.maximum}
OPS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def spell(*patterns):
    return [form for pattern in patterns for form in expand(pattern)]


INTEGER = spell("<and|or|xor>.<b32|b64>", "add.<u32|s32|u64>", "<min|max>.<u32|s32|u64|s64>")
WIDE = spell("<|v2.|v4.>f32", "f64")
HALF = spell("<v2|v4|v8>.<f16|bf16>", "<|v2.|v4.><f16|bf16>x2")
FP8 = spell("<v4|v8>.<e4m3|e5m2>", "<v2|v4|v8>.<e4m3|e5m2>x2", "<|v2.|v4.><e4m3|e5m2>x4")


def kernel(body):
    return f""".version 8.8
.target sm_100a
.address_size 64
.visible .entry multimem(.param .u64 everywhere, .param .u64 own) {{
.reg .b64 %all, %own;
.reg .b32 %thread;
ld.param.u64 %all, [everywhere];
ld.param.u64 %own, [own];
mov.u32 %thread, %tid.x;
{body}
}}"""


def prepare(instruction, form):
    """The PTX in which each thread moves its row, and a random array for each GPU and one more."""
    kind = form.split(".")[-1]
    count = next((int(part[1]) for part in form.split(".") if part.startswith("v")), 1)
    bits = width(kind)
    size = count * bits // 8
    names = [f"%v{index}" for index in range(count)]
    value = "{" + ", ".join(names) + "}" if count > 1 else names[0]
    own = [f"[%own+{index * bits // 8}]" for index in range(count)]
    body = f".reg .b{bits} %v<8>;"
    body += "".join(f"mad.wide.u32 {at}, %thread, {size}, {at};" for at in ("%all", "%own"))
    if instruction.startswith("ld_reduce"):
        body += f"multimem.{instruction}.{form} {value}, [%all];"
        body += "".join(f"st.b{bits} {at}, {name};" for name, at in zip(names, own, strict=True))
    else:
        body += "".join(f"ld.b{bits} {name}, {at};" for name, at in zip(names, own, strict=True))
        body += f"multimem.{instruction}.{form} [%all], {value};"
    ptxas.assemble(kernel(body), "sm_100a")

    dtype, random = np.dtype(DTYPES[kind.partition("x")[0]]), np.random.default_rng(0)
    shape = GPUS + 1, THREADS * size // dtype.itemsize
    if dtype.kind in "iu":
        arrays = np.frombuffer(random.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    else:
        arrays = random.normal(0, 8, shape).astype(dtype)
    return kernel(body), [array.copy() for array in arrays]


def launch(ptx, replicas, own, gpus=(1,)):
    machine = sim.Machine(GPUS)
    everywhere = machine.multicast([replica.view(np.uint8) for replica in replicas])
    for gpu in gpus:
        machine.launch_ptx(ptx, everywhere, own.view(np.uint8), grid=1, block=THREADS, gpu=gpu)
    assert machine.synchronize().findings == []


@pytest.mark.parametrize(
    "form",
    INTEGER
    + [f"add.{form}" for form in WIDE]
    + [f"{op}.{form}" for op in ("add", "min", "max", "add.acc::f32") for form in HALF]
    + [f"{op}.{form}" for op in ("add", "min", "max", "add.acc::f16") for form in FP8],
)
def test_ld_reduce_combines_every_gpu_in_the_accumulators_type(form):
    ptx, (result, *replicas) = prepare("ld_reduce.acquire.sys.global", form)
    launch(ptx, replicas, result)
    accumulator = "f4" if "acc::f32" in form else "f2" if "acc::f16" in form else result.dtype
    total = functools.reduce(OPS[form.split(".")[0]], np.array(replicas).astype(accumulator))
    assert result.tobytes() == total.astype(result.dtype).tobytes()


@pytest.mark.parametrize("form", ["b32", "s64", *WIDE, *HALF, *FP8])
def test_st_writes_every_gpu(form):
    ptx, (values, *replicas) = prepare("st.weak", form)
    launch(ptx, replicas, values)
    assert {replica.tobytes() for replica in replicas} == {values.tobytes()}


@pytest.mark.parametrize("form", [*INTEGER, *(f"add.{form}" for form in WIDE + HALF), "max.v4.f16"])
def test_red_from_two_gpus_updates_every_gpu_twice(form):
    ptx, (values, *replicas) = prepare("red.release.sys", form)
    op = OPS[form.split(".")[0]]
    expected = op(op(np.array(replicas), values), values)
    launch(ptx, replicas, values, gpus=(0, 2))
    assert np.array(replicas).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ("multimem.st.b32 [%own], %thread;", "multimem-address"),
        ("st.b32 [%all], %thread;", "multimem-address"),
        ("multimem.ld_reduce.add.u32 %thread, [%all+64];", "out-of-bounds"),
        ("multimem.red.add.u32 [%all+-4], %thread;", "out-of-bounds"),
        ("multimem.red.add.u32 [%all+2], %thread;", "misaligned-access"),
    ],
)
def test_a_wrong_address_is_a_fault(body, rule):
    own, *replicas = (np.zeros(16, np.uint32) for _ in range(GPUS + 1))
    with pytest.raises(SyncError) as fault:
        launch(kernel(body), replicas, own)
    assert [finding.rule for finding in fault.value.findings] == [rule]


def test_the_seed_picks_the_order_of_a_sum_and_every_gpu_repeats_it():
    ptx = kernel(".reg .f32 %v; multimem.ld_reduce.add.f32 %v, [%all]; st.f32 [%own], %v;")
    values = np.float32([2**24, 1, 1.5])
    sums = set()
    for seed in range(12):
        machine, totals = sim.Machine(GPUS, seed=seed), np.zeros((GPUS, 1), np.float32)
        everywhere = machine.multicast([np.float32([value]) for value in values])
        for gpu in range(GPUS):
            machine.launch_ptx(ptx, everywhere, totals[gpu], grid=1, block=1, gpu=gpu)
        machine.synchronize()
        (total,) = np.unique(totals)
        sums.add(total)
    assert sums == {a + b + c for a, b, c in itertools.permutations(values)}
    assert len(sums) > 1
