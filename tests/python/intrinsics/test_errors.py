"""Bad input is refused with the rule, the value and the user's line."""

import inspect

import pytest
import tvm
from tvm.script import tirx as T

import tirx_sync
from support.scaffold import kernel_of
from tirx_sync import SyncError

P, G5, TMA = T.ptx, T.ptx.tcgen05, T.ptx.cp_async.bulk.tensor
F16 = {"d_dtype": "float32", "a_dtype": "float16", "b_dtype": "float16"}
FP8_B = {"a_dtype": "float8_e5m2", "b_dtype": "float8_e4m3fn", "K": 32, "trans_b": True}
INT8_B = FP8_B | {"d_dtype": "int32", "a_dtype": "int8", "b_dtype": "uint8"}


def idesc(o, **changes):
    shape = {"M": 128, "N": 128, "K": 16, "trans_a": False, "trans_b": False}
    return G5.encode_instr_descriptor(T.address_of(o.u32), **{**F16, **shape, **changes})


def scaled_idesc(o, **changes):
    scales = dict.fromkeys(("sfa_dtype", "sfb_dtype"), "float8_e8m0fnu")
    rest = {"sfa_tmem_addr": 0, "sfb_tmem_addr": 4, "M": 128, "trans_a": False}
    return G5.encode_instr_descriptor_block_scaled(o.u32, **F16 | scales | rest | changes)


def wgmma(o, **changes):
    options = {"M": 64, "N": 8, "K": 16, "in_dtype": "float16", "out_dtype": "float32"}
    options |= {"transA": False, "transB": False, "scaleA": 1, "scaleB": 1, "scaleD": True}
    return P.wgmma.mma_async.ss(o.u64, o.u64, o.regs("float32", 4), **options | changes)


def mma(o, *lanes, **changes):
    options = {**F16, "use_a_tmem": False, "cta_group": 1, **changes}
    return G5.mma(o.u32, o.u64, o.u64, o.u32, *lanes, **options)


# fmt: off
BAD_CALLS = [
    (lambda o: P.red(o.word, 1, sem="acquire"), "'relaxed' or 'release', got 'acquire'"),
    (lambda o: P.red(o.word, 1, scope="block"), "'cta', 'cluster', 'gpu' or 'sys', got 'block'"),
    (lambda o: P.red(o.word, 1, op='add;"); evil("'), "op must be 'add', "),
    (lambda o: P.red(o.word, 1.5), "value must be an integer, got 1.5"),
    (lambda o: P.red(o.word, 2**32), "to 4294967295, got 4294967296"),
    (lambda o: P.red(o.word, o.u64), "must be uint32, like the memory"),
    (lambda o: P.red(o.word, o.regs("float32", 4)), "uint32, like the memory, got 4 x float32"),
    (lambda o: P.red(o.word, object()), "must be a TVM expression or a literal"),
    (lambda o: P.red(o.word, 1, order="relaxed"), "'order'; its arguments are ptr, value, op"),
    (lambda o: P.red(o.ptr("float32"), o.regs("float32", 3)), "width of 1, 2 or 4, got 3"),
    (lambda o: P.red(o.ptr("int64"), 1), "use uint64"),
    (lambda o: P.red(o.ptr("float32"), 1.0, op="max"), "got 'float32'"),
    (lambda o: P.red(T.address_of(o.u32), 1), "global or shared memory, got local memory"),
    (lambda o: P.red(o.memory["uint32"][0], 1), "pass its address"),
    (lambda o: P.red(o.ptr("float32", "shared"), o.regs("float32", 2)), "must go to global"),
    (lambda o: P.red(o.word, 1, pred=1.0), "pred must be a boolean or an integer"),
    (lambda o: P.red(o.ptr("float16"), o.local["float16"][1:5]), "multiple of 2 elements"),
    (lambda o: P.atom(o.u32, o.word, 1, op="cas"), "op='cas' and no compare"),
    (lambda o: P.atom(o.u32, o.word, 1, compare=0), "op='add' and compare"),
    (lambda o: P.atom(o.memory["uint32"][1], o.word, 1), "dst must be a local buffer"),
    (lambda o: P.atom(o.u64, o.word, 1), "dst must be uint32"),
    (lambda o: P.ld_bypass(o.local["uint32"][254:258], o.word), "runs past the end"),
    (lambda o: P.multimem.st(o.word, o.regs("uint32", 3)), "4, 8 or 16 bytes, got 3 x uint32"),
    (lambda o: P.multimem.st(o.word, o.u32, sem="weak", scope="sys"), "takes no scope"),
    (lambda o: P.multimem.red(o.bar, 1), "global memory, got shared memory"),
    (lambda o: P.multimem.ld_reduce(o.regs("float16", 16), o.ptr("float16")), "4 or 8, got 16"),
    (lambda o: P.multimem.ld_reduce(o.u32, o.word, acc="f32"), "must be 'u32', got 'f32'"),
    (lambda o: P.semaphore.wait(o.word, 1, cmp="gt"), "'eq' or 'ge', got 'gt'"),
    (lambda o: P.semaphore.wait(o.word, o.u64), "must fit the uint32 semaphore"),
    (lambda o: P.semaphore.wait(o.ptr("float32"), 1), "'uint64', got 'float32'"),
    (lambda o: P.semaphore.wait(o.bar, 1), "global memory, got shared memory"),
    (lambda o: P.semaphore.signal(o.word, group="block"), "(id, threads), got 'block'"),
    (lambda o: P.semaphore.signal(o.word, group=(16, 64)), "from 0 to 15, got 16"),
    (lambda o: P.semaphore.signal(o.word, group=(1, 48)), "of 32 from 32 to 1024, got 48"),
    (lambda o: P.semaphore.acquire(o.regs("uint32", 2), o.word), "one value, got 2 x uint32"),
    (lambda o: P.mbarrier.init(o.bar, 0), "from 1 to 1048575, got 0"),
    (lambda o: P.mbarrier.init(o.bar, 2**20), "from 1 to 1048575, got 1048576"),
    (lambda o: P.mbarrier.init(o.ptr("uint64"), 1), "shared memory, got global memory"),
    (lambda o: P.mbarrier.init(o.shared["uint64"][0], 1), "pass its address"),
    (lambda o: P.mbarrier.arrive(o.bar, count=-1), "got -1"),
    (lambda o: P.mbarrier.arrive(o.bar, sem="release"), "sem and scope go together"),
    (lambda o: P.mbarrier.arrive(o.bar, remote=1, space="shared"), "remote needs space="),
    (lambda o: P.mbarrier.arrive.expect_tx(o.bar, 2**20), "from 0 to 1048575, got 1048576"),
    (lambda o: P.mbarrier.wait(o.bar, 2), "phase must be 0 or 1, got 2"),
    (lambda o: P.barrier.cluster.arrive("acquire"), "'release' or 'relaxed', got 'acquire'"),
    (lambda o: G5.alloc(o.bar, 0), "32, 64, 128, 256 or 512, got 0"),
    (lambda o: G5.alloc(o.bar, 48), "32, 64, 128, 256 or 512, got 48"),
    (lambda o: G5.dealloc(o.u32, 1024), "32, 64, 128, 256 or 512, got 1024"),
    (lambda o: G5.alloc(o.word, 32), "shared memory, got global memory"),
    (lambda o: G5.alloc(o.bar, 32, cta_group=4), "cta_group must be 1 or 2, got 4"),
    (lambda o: G5.ld(o.u32, o.u32, shape="16x256b", num=2), "takes 8 registers, got 1"),
    (lambda o: G5.ld(o.u32, o.u32, shape="32x32b", num=o.u32), "num for shape 32x32b must be"),
    (lambda o: G5.st(o.u32, o.local["float16"][0], shape="32x32b", num=1), "32-bit registers"),
    (lambda o: G5.st(o.u32, o.u32, shape="32x32b", num=1, row=128), "0 to 127, got 128"),
    (lambda o: G5.cp(o.u32, o.u64, shape="32x128b"), "must be 'warpx4', got ''"),
    (lambda o: G5.cp(o.u32, o.u32, shape="128x128b"), "64-bit matrix descriptor"),
    (lambda o: G5.encode_matrix_descriptor(T.address_of(o.u64), o.bar, 1, 1, 5), "4, got 5"),
    (lambda o: G5.encode_matrix_descriptor(T.address_of(o.u32), o.bar, 1, 1, 0), "of a uint64"),
    (lambda o: idesc(o, M=96), "must be 64 or 128, got 96"),
    (lambda o: idesc(o, N=20), "multiple of 8 from 8 to 256, got 20"),
    (lambda o: idesc(o, N=24, n_cta_groups=2), "multiple of 16 from 16 to 256, got 24"),
    (lambda o: idesc(o, **FP8_B, N=24), "transposed 8-bit B must be a multiple of 16 from 16"),
    (lambda o: idesc(o, **FP8_B, N=48, n_cta_groups=2), "multiple of 32 from 32 to 256, got 48"),
    (lambda o: idesc(o, **INT8_B, N=8), "multiple of 16 from 16 to 256, got 8"),
    (lambda o: scaled_idesc(o, **FP8_B, N=40), "multiple of 16 from 16 to 256, got 40"),
    (lambda o: idesc(o, **FP8_B | {"b_dtype": "float6_e2m3fn"}), "trans_b needs elements of 8"),
    (lambda o: P.fence.proxy_tensormap("acquire"), "sem='acquire' and no addr"),
    (lambda o: P.cp_async(o.bar, o.word, 12), "cp_size must be 4, 8 or 16, got 12"),
    (lambda o: P.cp_async(o.word, o.word, 16), "dst_ptr must point to shared memory, got global"),
    (lambda o: P.cp_async(o.bar, o.word, 4, cache_hint="evict_last", cache_policy=0), "policy too"),
    (lambda o: P.cp_async.wait_group(-1), "num must be from 0"),
    (lambda o: P.cp_async_bulk_g2s_cta(o.bar, o.word, 2**20, o.bar), "to 1048560, got 1048576"),
    (lambda o: P.cp_async_bulk_g2s_cta(o.bar, o.word, 16, o.word), "[mbarrier-space]"),
    (lambda o: P.cp_async_bulk_g2s_cluster(o.bar, o.word, 16, o.bar, cta_mask=3), "multicast=True"),
    (lambda o: P.cp_async_bulk_s2g(o.word, o.bar, 16, byte_mask=1), "needs cp_mask=True"),
    (lambda o: TMA.s2g(2, o.bar, o.word, "", 0), "dim=2 takes 2 coordinates, got 1"),
    (lambda o: TMA.s2g(1, o.bar, o.bar, "", 0), "tensormap_addr must point to global memory"),
    (lambda o: TMA.prefetch(1, o.word, "", 1.5), "coords must be an integer"),
    (lambda o: TMA.g2s_cluster(1, o.bar, o.bar, o.word, 3, 1, "", 0, multicast=False), "0b11 does"),
    (lambda o: wgmma(o, N=16), "N=16 takes 8 registers of float32 accumulators, got 4"),
    (lambda o: wgmma(o, K=32), "[mma-shape]"),
    (lambda o: wgmma(o, out_dtype="float16"), "must be float16, like out_dtype"),
    (lambda o: wgmma(o, scaleA=0.5), "scaleA must be 1 or -1, got 0.5"),
    (lambda o: P.wgmma.encode_matrix_descriptor(o.u64, o.bar, 1, 1, 4), "0 to 3, got 4"),
    (lambda o: P.setmaxnreg(True, 100), "multiple of 8 from 24 to 256, got 100"),
    (lambda o: P.ld_acquire(o.bar, "uint32", "u32"), "global memory, got shared memory"),
    (lambda o: P.ld_acquire(o.word, "uint32", "u64"), "must hold the uint64 that is loaded"),
    (lambda o: P.ld_acquire(o.word, "uint32", "u32", vec="v2"), "vec='v2' needs dst"),
    (lambda o: P.ld_volatile(o.word, "uint32", "u32", dst=o.word), "dst must be a local buffer"),
    (lambda o: P.ld(o.word, "uint64", "u64", dst=o.local["uint32"][255]), "run past the end"),
    (lambda o: P.st_release(o.word, 1, 2, ptx_type="u32"), "either 1 values or src, got 2"),
    (lambda o: P.st_release(o.word, o.u32, ptx_type="f32"), "must be float32, like ptx_type"),
    (lambda o: P.atom_scalar(o.word, 1, op="add", ptx_type="u32; trap"), "got 'u32; trap'"),
    (lambda o: idesc(o, K=32), "must be 16, got 32"),
    (lambda o: idesc(o, sat_d=True), "sat_d needs d_dtype='int32'"),
    (lambda o: mma(o, b_dtype="int8"), "must be 'float16', got 'int8'"),
    (lambda o: mma(o, d_dtype="int32"), "'float32' or 'float16', got 'int32'"),
    (lambda o: mma(o, 0, 0, cta_group=2), "takes 8 words for cta_group 2, got 2"),
    (lambda o: mma(o, scale_input_d=16), "14 or 15, got 16"),
    (lambda o: mma(o, use_a_tmem=True), "32-bit tensor memory address, got uint64"),
    (lambda o: mma(o, 1, 0, 0, 0, weight_stationary=True), "must be 0, got 1"),
]
# fmt: on


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[text for _, text in BAD_CALLS])
def test_a_bad_argument_is_refused_while_tracing(call, message):
    with pytest.raises(SyncError) as error:
        kernel_of(call)
    assert message in str(error.value)


def test_a_traced_error_shows_the_line_inside_a_macro():
    @T.inline
    def allocate(slot):
        T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=48)

    line = inspect.currentframe().f_lineno - 2
    with pytest.raises(SyncError) as error:

        @T.prim_func
        def kernel():
            T.device_entry()
            T.thread_id([32])
            slot = T.shared_scalar("uint32")
            allocate(slot)

    (finding,) = error.value.findings
    assert (finding.rule, str(finding.location)) == ("tmem-columns", f"{__file__}:{line}")
    assert "T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=48)" in str(error.value)


def fp8_load(o):
    return P.multimem.ld_reduce(o.regs("float8_e4m3fn", 16), o.ptr("float8_e4m3fn"))


@pytest.mark.parametrize(
    ("call", "arch", "named"),
    [
        (lambda o: G5.wait.ld(), "sm_90a", "sm_100a"),
        (lambda o: G5.wait.ld(), "sm_100", "sm_100a"),
        (lambda o: G5.wait.ld(), "sm_120a", "sm_100a"),
        (lambda o: G5.shift(o.u32), "sm_100f", "sm_100a"),
        (wgmma, "sm_100a", "sm_90a"),
        (lambda o: P.clc_try_cancel(o.bar, o.bar), "sm_90a", "sm_100"),
        (fp8_load, "sm_90a", "sm_100a"),
        (lambda o: P.mbarrier.try_wait(o.bar, 0), "sm_80", "sm_90"),
    ],
)
def test_compile_names_a_target_that_has_the_instruction(call, arch, named):
    kernel = kernel_of(call)
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    with pytest.raises(SyncError, match=rf"needs {named}.* the target is {arch}\b") as error:
        tvm.compile(kernel, target=target, tir_pipeline="tirx")
    assert error.value.findings[0].location.file.endswith("scaffold.py")


def test_an_unknown_target_refuses_nothing():
    kernel = kernel_of(lambda o: G5.wait.ld(), fp8_load, lambda o: P.red(o.ptr("bfloat16"), 1.5))
    cuda = tirx_sync.emit(kernel, "sm_50").cuda
    assert all(text in cuda for text in ("tcgen05.wait::ld", "v4.e4m3x4", "add.noftz.bf16"))
