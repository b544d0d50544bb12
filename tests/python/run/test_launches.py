"""TVM's and Triton's kernels take torch's tensors, in streams and in graphs."""

import copy
import functools
import pickle
import threading
import time

import pytest
import torch
import triton
import triton.language as tl
import tvm
from cuda.bindings import driver
from torch.testing import assert_close
from triton.tools.tensor_descriptor import TensorDescriptor
from tvm.script import tirx as T

from tirx_sync import sim

pytestmark = pytest.mark.requires_gpu("sm_90")
N = 128


@T.prim_func
def tvm_double(A: T.Buffer((N,), "float32"), B: T.Buffer((N,), "float32")):
    T.device_entry()
    T.cta_id([1])
    tx = T.thread_id([N])
    B[tx] = A[tx] * 2


@triton.jit
def triton_double(source, target, N: tl.constexpr):
    offsets = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(target + offsets, 2 * tl.load(source + offsets))


@triton.jit
def load(address):
    return tl.load(address.to(tl.pointer_type(tl.float32)))


@triton.jit
def read_at(address, target):
    tl.store(target, load(address))


@functools.cache
def compiled():
    return tvm.compile(tvm_double, target="cuda", tir_pipeline="tirx")


@pytest.fixture(params=["tvm", "triton"])
def double(request):
    if request.param == "tvm":
        return compiled()
    return lambda source, target: triton_double[(1,)](source, target, N)


def ones(*shape):
    return torch.ones(shape or N, device="cuda")


def test_kernels_and_torch_ops_run_in_stream_order(double):
    x = ones(2, N)
    x[0] += 1
    double(x[0], x[1])
    x[0] = x[1] + 1
    double(x[0], x[1])
    assert_close(x[1], 10 * ones())


READERS = {
    "legacy": lambda y: torch.Tensor([y[0]]),
    "integers": lambda y: torch.tensor(data=[y.view(torch.int32)[0]]).int().view(torch.float32),
    "new": lambda y: y.new([y[0]]),
    "pickle": lambda y: pickle.loads(pickle.dumps(y)),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_reading_behind_the_dispatchers_back_waits_for_the_kernel(read):
    triton_double[(1,)](ones(), y := ones(), N)
    assert read(y)[0] == 2


def test_a_cpu_tensor_is_refused(double):
    with pytest.raises((TypeError, ValueError), match=r"device_type|cpu tensor"):
        double(torch.ones(N), ones())


def test_a_temporary_lasts_for_the_launch_that_is_queued(double):
    results = [ones() for _ in range(3)]
    for index, result in enumerate(results):
        double(index * ones(), result)
    assert [result[-1].item() for result in results] == [0, 2, 4]


@pytest.mark.parametrize("behind_a_launch", [False, True])
def test_a_freed_tensor_is_out_of_bounds(behind_a_launch, reports):
    x, y = ones(), ones()
    address = x.data_ptr()
    with reports("out-of-bounds") as found:
        if behind_a_launch:
            read_at[(1,)](address, y)
        del x
        read_at[(1,)](address, y)
    assert "return tl.load(address" in str(found[0])
    assert "freed at test_launches.py:" in found[0].message


def test_an_overrun_names_the_tensor_and_the_line(reports):
    short = torch.ones(N - 4, device="cuda")
    with reports("out-of-bounds") as found:
        triton_double[(1,)](short, ones(), N)
    assert "source[124]" in found[0].message and "tl.load(source" in str(found[0])


def test_a_triton_kernel_may_reach_past_its_view_within_the_storage():
    x, y = ones(), ones()
    triton_double[(1,)](x[:1], y[:1], N)
    assert y[-1] == 2


def test_reading_an_empty_tensor_is_reported_until_it_is_written(double, reports):
    x, y = torch.empty(N, device="cuda"), ones()
    with reports("poison-read"):
        double(x, y)
    with reports():
        x.view(torch.int32).fill_(-1)
        double(x, y)


def test_the_unwritten_part_of_an_empty_tensor_stays_poison(double, reports):
    x, y = torch.empty(2, N, device="cuda"), ones()
    with reports():
        double(x[0].zero_(), y)
    with reports("poison-read"):
        double(x[1], y)
    with reports():
        x[1].view(torch.int32).fill_(-1)
        double(x[1], y)


@pytest.mark.parametrize(
    "read", [torch.sum, torch.Tensor.cpu, lambda y: y.add_(1), lambda y: y[-1:] * 2]
)
def test_an_op_that_reads_what_a_kernel_left_unwritten_is_reported(read, reports):
    y = torch.empty(N + 1, device="cuda")
    with reports():
        triton_double[(1,)](ones(), y, N)
        assert y[:N].sum() == 2 * N
    with reports("poison-read") as found:
        read(y)
    assert found[0].message.startswith("aten::") and found[0].location.file == __file__


def test_what_a_kernel_wrote_is_not_poison_even_if_it_looks_so(reports):
    @triton.jit
    def minus_one(out):
        tl.store(out + tl.arange(0, 4), -1)

    out = torch.empty(8, dtype=torch.int32, device="cuda")
    with reports():
        minus_one[(1,)](out)
        assert out[:4].sum() == -4


def test_a_kernel_that_takes_freed_memory_races_with_its_last_user(double, reports):
    x = ones()
    with reports("data-race") as found:
        torch.cuda.empty_cache()
        temporary = ones()
        on_side_stream(lambda: double(temporary, x))
        temporary = None
        double(x.new_ones(N).cpu().cuda(), torch.empty(N, device="cuda"))
    assert "record_stream" in found[0].fix


@pytest.mark.parametrize("records", [True, False])
def test_a_kernel_may_take_freed_memory_through_a_table_of_pointers(records, reports):
    @triton.jit
    def clear_first(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 0)

    table = torch.zeros(1, dtype=torch.int64, device="cuda")
    with reports(*[] if records else ["data-race"]):
        torch.cuda.empty_cache()
        temporary = ones()
        side = on_side_stream(temporary.sum)
        if records:
            temporary.record_stream(side)
        del temporary
        fresh = torch.empty(N, device="cuda")
        clear_first[(1,)](table.fill_(fresh.data_ptr()))


@pytest.mark.parametrize("dtype", ["float16", "int16", "uint64"])
def test_tvm_refuses_a_scalar_that_it_cannot_pass(dtype):
    @T.prim_func
    def store(A: T.Buffer((1,), dtype), value: getattr(T, dtype)):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[0] = value

    module = tvm.compile(store, target="cuda", tir_pipeline="tirx")
    with pytest.raises(tvm.error.InternalError, match=f"Cannot handle {dtype} as device function"):
        module(tvm.runtime.empty((1,), dtype, tvm.cuda(0)), 1)


def test_tvm_and_torch_share_tensors_both_ways():
    theirs = tvm.runtime.empty((N,), "float32", tvm.cuda(0))
    compiled()(tvm.runtime.from_dlpack(ones()), theirs)
    ours = torch.from_dlpack(theirs)
    ours += 1
    assert ours.is_cuda and theirs.numpy().tolist() == [3] * N


def on_side_stream(work, *, after=True):
    side = torch.cuda.Stream()
    if after:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    return side


JOINS = {
    "wait_stream": lambda side: torch.cuda.current_stream().wait_stream(side),
    "wait_event": lambda side: side.record_event().wait(),
    "stream": lambda side: side.synchronize(),
    "event": lambda side: side.record_event().synchronize(),
    "device": lambda side: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_streams_that_wait_for_each_other_do_not_race(join, double):
    x, y, z = ones(3, N)
    join(on_side_stream(lambda: double(x + 1, y)))
    double(y.add_(1), z)
    assert_close(z, 10 * ones())


@pytest.mark.parametrize("writer", ["kernel", "torch"])
@pytest.mark.parametrize("reader", ["kernel", "torch", "copy"])
def test_work_on_two_streams_races_without_a_wait(writer, reader, double, reports):
    x, y, z = ones(3, N)
    with reports("data-race") as found:
        on_side_stream(lambda: double(x, y) if writer == "kernel" else y.mul_(2))
        {"kernel": lambda: double(y, z), "torch": y.sum, "copy": y.cpu}[reader]()
    assert found[0].location.file == __file__


@pytest.mark.parametrize("waits", [False, True])
def test_tvms_copy_to_the_host_races_with_another_stream(waits, double, reports):
    x, y = ones(), ones()
    with reports(*[] if waits else ["data-race"]) as found:
        side = on_side_stream(lambda: double(x, y))
        if waits:
            side.synchronize()
        tvm.runtime.from_dlpack(y).numpy()
    assert all(race.location.file == __file__ for race in found)


def test_a_side_stream_races_with_the_op_that_made_its_input(double, reports):
    with reports("data-race"):
        x, y = ones(), ones()
        on_side_stream(lambda: double(x, y), after=False)
    with reports():
        x, y = torch.ones(2, N).cuda()  # The host waits for a blocking copy.
        on_side_stream(lambda: double(x, y), after=False)


def test_computing_on_a_stream_does_not_order_it_before_another(double, reports):
    x, y, z = ones(3, N)
    with reports("data-race"):
        on_side_stream(lambda: (double(x, y), y.sum()))
        double(y, z)


@pytest.mark.parametrize("join", JOINS, ids=JOINS)
def test_the_host_must_wait_for_a_non_blocking_copy_before_it_reads(join, reports):
    x, host = ones(), torch.zeros(2, N, pin_memory=True)
    with reports():
        side = on_side_stream(lambda: host[0].copy_(x, non_blocking=True))
        host[1] += 1
    side = on_side_stream(lambda: host[0].copy_(x, non_blocking=True))
    with reports(*["data-race"] * join.startswith("wait")):  # Those hold up only a stream.
        JOINS[join](side)
        host[0].tolist()
    side = on_side_stream(lambda: host[0].copy_(x, non_blocking=True))
    with reports():
        JOINS[join](side)
        torch.cuda.current_stream().synchronize()
        assert host.sum() == 2 * N


def test_a_non_blocking_copy_races_with_the_cpus_ops(reports):
    with reports("data-race") as found:
        ones().to("cpu", non_blocking=True).sum()
    assert found[0].location.file == __file__ and "non_blocking copy" in found[0].message
    pageable, pinned = torch.ones(N), torch.ones(N).pin_memory()
    with reports():
        pageable.cuda(non_blocking=True), pinned.cuda(non_blocking=True)
        pageable += pinned
    with reports("data-race"):
        pinned.cuda(non_blocking=True)
        pinned += pageable


def test_batch_norm_writes_its_running_statistics(reports):
    norm = torch.nn.BatchNorm1d(4).cuda()
    with reports("data-race"):
        norm(ones(2, 4))
        on_side_stream(norm.running_mean.sum, after=False)


def test_a_dependent_launch_does_not_overlap_the_kernel_before_a_torch_op(reports):
    x, y, z = ones(3, N)
    with reports():
        triton_double[(1,)](x, y, N)
        x.add_(1)
        triton_double[(1,)](y, z, N, launch_pdl=True)
    with reports("data-race"):
        triton_double[(1,)](x, y, N)
        triton_double[(1,)](y, z, N, launch_pdl=True)


def test_ops_on_separate_columns_do_not_race(reports):
    x = ones(8, 8)
    with reports():
        on_side_stream(lambda: x[:, ::2].mul_(2))
        x[:, 1::2] += 2
    assert x[7].tolist() == [2, 3] * 4


@triton.jit
def meet(flag, least):
    while tl.atomic_add(flag, 0) < least:
        pass
    tl.atomic_add(flag, 1)


@triton.jit(do_not_specialize=["least"])
def meet_in_time(flag, least):
    deadline = tl.extra.cuda.globaltimer() + 5_000_000_000
    while (tl.atomic_add(flag, 0) < least) & (tl.extra.cuda.globaltimer() < deadline):
        pass
    tl.atomic_add(flag, 1)


def test_ops_queue_behind_a_kernel_that_waits_for_a_later_one(reports):
    """The first round does not wait. Loading a kernel, or allocating, may wait for the spin."""
    flag, rows = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.tensor([1], device="cuda")
    x, side = ones(2, 4), torch.cuda.Stream()
    for least in 0, 2:
        with reports():
            flag.zero_(), x.fill_(1), torch.cuda.synchronize()
            with side:
                meet_in_time[(1,)](flag, least)
                total = (x[rows] + flag).sum().to("cpu", non_blocking=True)
            assert not side.query() if least else side.synchronize() is None
            x.add_(1)  # The flag alone orders this before the other stream's read.
            meet_in_time[(1,)](flag, 0), meet_in_time[(1,)](flag, 0)
            side.synchronize()
            assert total == 4 * (2 + 3 if least else 1 + 1)
            del total


LATER = {
    "deepcopy": copy.deepcopy,
    "resize": lambda x: x.resize_(1000)[:4],
    "no meta kernel": lambda x: torch.ops.aten._standard_gamma_grad(x, x).nan_to_num() * 0 + x,
}


@pytest.mark.parametrize("op", LATER.values(), ids=LATER)
def test_no_op_needs_its_stream_to_drain(op, simulated, reports):
    flag, x = torch.zeros(1, dtype=torch.int32, device="cuda"), ones(4)
    if op is LATER["resize"] and not hasattr(x.untyped_storage(), "_swap_data_ptr_"):
        pytest.skip("needs a later torch")
    with reports():
        torch.cuda.synchronize()
        meet[(1,)](flag, 1)
        triton_double[(1,)](x, x, 4)
        result = op(x.add_(1))
        with torch.cuda.Stream():
            meet[(1,)](flag, 0)
        assert result.tolist() == [3] * 4


def test_a_kernel_that_waits_for_no_launch_is_a_deadlock_where_the_host_waits(reports):
    flag = torch.zeros(1, dtype=torch.int32, device="cuda")
    with reports("deadlock"):
        meet[(1,)](flag, 2)
        later = flag + 1
        with pytest.raises(ValueError, match="deadlock"):
            later.item()


@T.prim_func
def one_arrival_short(A: T.Buffer((N,), "float32")):
    T.device_entry()
    T.cta_id([1])
    tx = T.thread_id([N])
    bars = T.alloc_buffer((2,), "uint64", scope="shared")
    if tx < 2:
        T.ptx.mbarrier.init(bars.ptr_to([tx]), N + tx)
    T.cuda.cta_sync()
    for i in range(2):
        T.ptx.mbarrier.arrive(bars.ptr_to([i]))
        T.ptx.mbarrier.try_wait(bars.ptr_to([i]), 0)
    A[tx] = 0


def test_a_hang_keeps_its_cause_after_a_query_that_did_not_block(reports):
    kernel, x = tvm.compile(one_arrival_short, target="cuda", tir_pipeline="tirx"), ones()
    with reports("deadlock") as found:
        kernel(x)
        assert not torch.cuda.current_stream().query()
    assert f"has a count of {N + 1}, but {N} arrive" in found[0].message


def test_a_deadlock_waits_for_a_thread_that_uses_torch_and_for_no_other(simulated, reports):
    flag = torch.zeros(1, dtype=torch.int32, device="cuda")

    def late_peer():
        time.sleep(0.1)
        with torch.cuda.Stream():
            meet[(1,)](flag, 0)

    torch.cuda.synchronize()
    (bystander := threading.Timer(3600, print)).start()
    try:
        with reports():
            meet[(1,)](flag, 1)
            threading.Thread(target=late_peer, daemon=True).start()
            torch.cuda.current_stream().synchronize()
        with reports("deadlock"):
            meet[(1,)](flag, 5)
    finally:
        bystander.cancel()


@pytest.mark.requires_gpu(count=2)
@pytest.mark.parametrize("waits", [True, False])
def test_a_kernel_reads_a_peers_memory_after_a_wait_for_its_stream(waits, reports):
    with reports(*[] if waits else ["data-race"]):
        x = ones()
        with torch.cuda.device(1):
            y = ones().copy_(x)
            assert triton.runtime.driver.active.get_active_torch_device() == y.device
            x.add_(1)
            if waits:
                torch.cuda.current_stream().wait_stream(torch.cuda.current_stream(0))
            triton_double[(1,)](x, y, N)
        assert y[0] == 4


def test_a_kernel_that_is_not_modelled_is_an_error_even_if_it_is_caught(reports):
    @triton.jit
    def profiled(out):
        tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, %pm0;", "=r", [], tl.int32, False, 1))

    with reports("invalid-ptx"), pytest.raises(ValueError, match="pm0"):
        profiled[(1,)](ones())


def test_a_graph_does_nothing_until_it_is_replayed(double):
    x, y, graph = ones(), ones(), torch.cuda.CUDAGraph()
    double(ones(), ones())
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        x += 1
        double(x * 10, y)
        total = y.sum() + torch.zeros((), device="cuda")
    assert x[0] == y[0] == 1
    for expected in 40, 60:
        graph.replay()
        assert y[0] == expected and total == N * expected


def test_a_graph_keeps_its_branches(double):
    x, left, right = ones(3, N)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    double(ones(), ones())
    with torch.cuda.graph(graph):
        x += 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            double(x, left)
        double(x, right)
        torch.cuda.current_stream().wait_stream(side)
        total = left + right
    graph.replay()
    assert_close(total, 8 * ones())


def test_the_autotuner_runs_every_configuration_and_benchmarks_end():
    ran = []
    configs = [
        triton.Config({"N": n}, pre_hook=lambda args: ran.append(args["N"])) for n in (32, N)
    ]
    tuned, y = triton.autotune(configs, key=[])(triton_double), ones()
    tuned[lambda meta: (N // meta["N"],)](ones(), y)
    assert set(ran) == {32, N} and y.tolist() == [2] * N
    assert triton.testing.do_bench(lambda: y.add_(1), rep=1) > 0


def test_triton_takes_a_descriptor_a_tuple_and_scalars():
    @triton.jit
    def scale(tiles, factors):
        tiles.store([0, 0], tiles.load([0, 0]) * factors[0] + factors[1])

    x = ones(24, 32)
    scale[(1,)](TensorDescriptor.from_tensor(x[:16], [32, 32]), (1.5, -3))
    assert x[:, 0].tolist() == [-1.5] * 16 + [1] * 8


def encode(x, box):
    return driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        2,
        x.data_ptr(),
        [driver.cuuint64_t(size) for size in reversed(x.shape)],
        [driver.cuuint64_t(4 * x.stride(0))],
        [driver.cuuint32_t(size) for size in reversed(box)],
        [driver.cuuint32_t(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def test_cuda_bindings_encodes_a_tensor_map_or_returns_the_drivers_status(simulated):
    x = ones(24, 64)
    status, encoded = encode(x, (8, 32))
    words = b"".join(int(word).to_bytes(8, "little") for word in encoded.opaque)
    assert status == driver.CUresult.CUDA_SUCCESS
    assert words == sim.TensorMap(x.cpu(), (8, 32), swizzle=128).encode(x.data_ptr())
    assert encode(x, (8, 64))[0] == driver.CUresult.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(NotImplementedError, match="cuMemCreate is not emulated"):
        driver.cuMemCreate(0, None, 0)


def test_a_refused_tensor_map_is_the_error_that_tvm_raises():
    @T.prim_func
    def encode_ragged_rows(A: T.Buffer((16, 16), "float16")):
        out: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        T.call_packed(
            "runtime.cuTensorMapEncodeTiled", out, "float16", 2, A.data,
            16, 16, 32, 7, 16, 1, 1, 0, 0, 0, 0,
        )  # fmt: skip
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[0, 0] = 0

    module = tvm.compile(encode_ragged_rows, target="cuda", tir_pipeline="tirx")
    with pytest.raises(tvm.error.InternalError, match="multiple of 16"):
        module(ones(16, 16).half())


def test_a_fault_is_raised_where_the_program_waits_and_later_launches_run(reports):
    y = ones()
    with reports("out-of-bounds"):
        read_at[(1,)](1 << 43, y)
        with pytest.raises(ValueError, match="out-of-bounds"):
            torch.cuda.synchronize()
    triton_double[(1,)](ones(), y, N)
    assert y[0] == 2


def test_our_kernels_need_no_machine(simulated):
    from tirx_sync.kernels import gemm_sm100, splitk_gemv

    A, B = (torch.randint(-2, 3, (n, 2048), device="cuda").bfloat16() for n in (24, 8))
    expected = (A.float() @ B.float().T).bfloat16()
    assert_close(gemm_sm100(A, B), expected, rtol=0, atol=0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = splitk_gemv(A, B[0])
    graph.replay()
    assert_close(y, expected[:, 0], rtol=0, atol=0)
