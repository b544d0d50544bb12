"""What the intrinsics compile to. Everything here is assembled, and nothing is run."""

import itertools
import re

import pytest
import tvm
from tvm.backend.cuda.cpp import descriptors as tvm_descriptors
from tvm.script import tirx as T

import tirx_sync
from support.scaffold import kernel_of
from tirx_sync.testing import assert_ptx, listing


@pytest.fixture(autouse=True)
def fragments_are_not_whole_kernels():
    with tirx_sync.options(check="off"):
        yield


def test_release_meets_the_group_before_it_publishes():
    kernel = kernel_of(lambda o: T.ptx.semaphore.release(o.word, 1, group=(3, 64)))
    assert_ptx(
        kernel, "sm_90a", in_order=["bar.sync", "st.release.gpu"], absent=["fence", "membar"]
    )


def test_wait_polls_relaxed_and_acquires_once():
    kernel = kernel_of(lambda o: T.ptx.semaphore.wait(o.word, 1, scope="sys"))
    in_order = ["ld.relaxed.sys", "ld.acquire.sys", "bar.sync"]
    assert_ptx(kernel, "sm_90a", in_order=in_order, count={"ld.acquire": 1})


def reader(synchronize):
    @T.prim_func
    def kernel(flag: T.Buffer((1,), "uint32"), A: T.Buffer((32,)), B: T.Buffer((32,))):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        seen = T.local_scalar("uint32")
        synchronize(seen, flag.ptr_to([0]))
        B[tid] = A[tid]

    return kernel


@pytest.mark.parametrize(
    "synchronize",
    [
        lambda seen, flag: T.ptx.semaphore.wait(flag, 1),
        lambda seen, flag: T.ptx.semaphore.acquire(seen, flag),
        lambda seen, flag: T.ptx.semaphore.wait_and_reset(flag, 1),
        lambda seen, flag: T.ptx.atom(seen, flag, 1, sem="acq_rel"),
        lambda seen, flag: T.ptx.ld_acquire(flag, "uint32", "u32"),
        lambda seen, flag: T.ptx.ld_global_acquire(seen, flag),
        lambda seen, flag: T.ptx.atom_scalar(flag, 1, sem="acquire", op="add", ptx_type="u32"),
        lambda seen, flag: T.ptx.mbarrier_test_wait_parity(seen, 0),
        lambda seen, flag: T.ptx.multimem.ld_reduce(seen, flag),
        lambda seen, flag: T.ptx.mbarrier.try_wait_acquire_cluster(seen, 0),
        lambda seen, flag: T.ptx.barrier.cluster.wait(acquire=True),
    ],
)
def test_data_after_an_acquire_is_not_read_through_the_noncoherent_cache(synchronize):
    kernel = reader(synchronize)
    assert_ptx(kernel, "sm_90a", absent=["ld.global.nc"])
    assert_ptx(tirx_sync.lower(kernel, "sm_90a"), "sm_90a", absent=["ld.global.nc"])


def test_only_the_kernel_that_synchronizes_loses_restrict():
    relaxed = reader(lambda seen, flag: T.ptx.red(flag, 1)).with_attr("global_symbol", "relaxed")
    waiting = reader(lambda seen, flag: T.ptx.semaphore.wait(flag, 1))
    module = tvm.IRModule({"relaxed": relaxed, "kernel": waiting})
    assert_ptx(module, "sm_90a", count={"ld.global.nc": 1})


SAME_AS_STOCK = {
    "red": (
        lambda o: T.ptx.red(o.word, o.u32, sem="release", pred=o.u32 > 1),
        lambda o: T.ptx["red.release.gpu.global.add.u32"](o.word, o.u32, pred=o.u32 > 1),
    ),
    "packed red": (
        lambda o: T.ptx.red(o.ptr("float16"), o.regs("float16", 8)),
        lambda o: T.ptx["red.relaxed.gpu.global.add.noftz.v4.f16x2"](
            o.word, *(o.local["uint32"][i] for i in range(4))
        ),
    ),
    "arrive": (
        lambda o: T.ptx.mbarrier.arrive.expect_tx(o.bar, 64),
        lambda o: T.ptx["mbarrier.arrive.expect_tx.shared.b64"](o.bar, 64),
    ),
    "wait": (
        lambda o: T.ptx.mbarrier.wait(o.bar, 1),
        lambda o: T.cuda.mbarrier_wait(o.bar, 1),
    ),
    "tcgen05.st": (
        lambda o: T.ptx.tcgen05.st(o.u32, o.regs("float32", 2), shape="32x32b", num=2),
        lambda o: T.ptx["tcgen05.st.sync.aligned.32x32b.x2.b32"](
            o.u32, o.local["float32"][0], o.local["float32"][1]
        ),
    ),
}


@pytest.mark.parametrize("name", SAME_AS_STOCK)
def test_an_intrinsic_costs_the_same_sass_as_its_stock_spelling(name):
    ours, stock = (tirx_sync.emit(kernel_of(call), "sm_100a").sass for call in SAME_AS_STOCK[name])
    assert len(listing.sass(ours)) > 4
    assert listing.sass(ours) == listing.sass(stock)


def test_ld_bypass_takes_the_widest_loads_that_divide_the_buffer():
    def load(count):
        return kernel_of(lambda o: T.ptx.ld_bypass(o.regs("float16", count), o.ptr("float16")))

    assert_ptx(load(24), "sm_80", count={"ld.volatile": 3, "ld.volatile.global.v4.b32": 3})
    assert_ptx(load(12), "sm_80", count={"ld.volatile": 3, "ld.volatile.global.v2.b32": 3})


def descriptor_bits(encode):
    script = tirx_sync.lower(kernel_of(encode), "sm_100a").script()
    return [int(bits) for bits in re.findall(r"\[0\] = T.uint32\((\d+)\)", script)]


@pytest.mark.parametrize(
    ("d", "a", "b", "k"),
    [
        ("float16", "float16", "float16", 16),
        ("float32", "bfloat16", "bfloat16", 16),
        ("float32", "tf32", "tf32", 8),
        ("float32", "float8_e4m3fn", "float8_e5m2", 32),
        ("int32", "uint8", "int8", 32),
    ],
)
def test_instruction_descriptors_match_those_of_tvm(d, a, b, k):
    cases = [
        {"M": m, "N": n, "K": k << sparse, "trans_a": ta, "trans_b": tb, "is_sparse": sparse}
        for m, n in ((64, 32), (128, 256))
        for ta, tb, sparse in itertools.product((False, True), repeat=3)
    ]
    types = {"d_dtype": d, "a_dtype": a, "b_dtype": b}

    def encode(o):
        for case in cases:
            T.evaluate(T.ptx.tcgen05.encode_instr_descriptor(o.u32, **types, **case))

    fold = tvm_descriptors.encode_instr_descriptor_dense_uint32
    assert descriptor_bits(encode) == [fold(**types, **case) for case in cases]


@pytest.mark.parametrize(
    ("a", "b", "scale", "k", "fields"),
    [  # From the ISA's tables: A type, B type and scale type.
        ("float8_e5m2", "float4_e2m1fn", "float8_e8m0fnu", 32, (1, 5, 1)),
        ("float4_e2m1fn", "float4_e2m1fn", "float8_e8m0fnu", 64, (1, 1, 1)),
        ("float4_e2m1fn", "float4_e2m1fn", "float8_e4m3fn", 64, (1, 1, 0)),
    ],
)
def test_block_scaled_descriptors_follow_the_isa(a, b, scale, k, fields):
    def encode(o):
        return T.ptx.tcgen05.encode_instr_descriptor_block_scaled(
            o.u32, d_dtype="float32", a_dtype=a, b_dtype=b, sfa_dtype=scale, sfb_dtype=scale,
            sfa_tmem_addr=0, sfb_tmem_addr=4, M=256, N=48, K=k, trans_a=False, trans_b=False,
            n_cta_groups=2, neg_b=True,
        )  # fmt: skip

    types = fields[0] << 7 | fields[1] << 10 | fields[2] << 23
    assert descriptor_bits(encode) == [types | 1 << 14 | 48 >> 3 << 17 | 256 >> 7 << 27]


FP8_MMA = {"d_dtype": "float32", "a_dtype": "float8_e5m2", "b_dtype": "float8_e5m2", "cta_group": 1}
SCALES = {"sfa_dtype": "float8_e8m0fnu", "sfb_dtype": "float8_e8m0fnu"}
D, A, B, IDESC, META, SFA, SFB = range(101, 108)
MASKS = (111, 112, 113, 114)


@pytest.mark.parametrize(
    ("form", "arguments", "isa_order"),
    [
        (T.ptx.tcgen05.mma, (D, A, B, IDESC, *MASKS), (D, A, B, IDESC, *MASKS)),
        (T.ptx.tcgen05.mma.sp, (D, A, B, META, IDESC, *MASKS), (D, A, B, META, IDESC, *MASKS)),
        (T.ptx.tcgen05.mma.block_scale, (D, A, B, SFA, SFB, IDESC), (D, A, B, IDESC, SFA, SFB)),
        (
            T.ptx.tcgen05.mma.sp.block_scale,
            (D, A, B, SFA, SFB, META, IDESC),
            (D, A, B, META, IDESC, SFA, SFB),
        ),
    ],
)
def test_an_mmas_operands_reach_the_places_that_the_isa_gives_them(form, arguments, isa_order):
    options = FP8_MMA | (SCALES if SFA in arguments else {})
    kernel = kernel_of(lambda o: form(*arguments, **options, use_a_tmem=True))
    ptx = tirx_sync.emit(kernel, "sm_100a").ptx
    constants = dict(re.findall(r"mov\.[bu]\d+\s+(%\w+), (\d+);", ptx))
    operands = re.findall(r"%rd?\d+|\b1\d\d\b", re.search(r"tcgen05\.mma\S+(.*?);", ptx)[1])
    assert tuple(int(constants.get(operand, operand)) for operand in operands) == isa_order
