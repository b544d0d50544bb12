import ml_dtypes  # noqa: F401  Gives NumPy the names bfloat16 and float8_e4m3fn.
import numpy as np
import pytest
from tvm.script import tirx as T

from support import protocol_workloads as workloads
from support import team_workloads
from support.protocol_errors import refused
from tirx_sync import Channel, SyncError, sim
from tirx_sync.testing import assert_ptx, assert_sass

pytestmark = pytest.mark.device_arch("sm_90")


def stream(link, dtype, count, steps):
    """Warp 0 sends ``sends`` messages, and warp 1 receives ``receives``."""

    @T.prim_func
    def kernel(
        state: T.Buffer((link.state_bytes,), "uint8"),
        src: T.Buffer((steps, 32, count), dtype),
        dst: T.Buffer((steps, 32, count), dtype),
        sends: T.int32,
        receives: T.int32,
    ):
        T.device_entry()
        cta = T.cta_id([2])
        lane = T.thread_id([32])
        message = T.alloc_local([count], dtype)
        if cta == 0:
            outbox = link.sender(state, lane)
            for step in range(sends):
                for i in T.unroll(count):
                    message[i] = src[step, lane, i]
                outbox.send(message)
        else:
            inbox = link.receiver(state, lane)
            for step in range(receives):
                inbox.recv(message)
                for i in T.unroll(count):
                    dst[step, lane, i] = message[i]

    return kernel


@pytest.mark.parametrize(
    ("dtype", "count"),
    [("float32", 1), ("bfloat16", 8), ("float16", 3), ("float8_e4m3fn", 5), ("float64", 2)],
)
def test_any_bit_pattern_arrives_unchanged(device, dtype, count):
    link = Channel(dtype, lanes=32, count=count, depth=2)
    bits = np.random.default_rng(0).integers(0, 256, (8, 32, count * np.dtype(dtype).itemsize))
    bits[:3] = np.reshape([0, 255, 1], (3, 1, 1))  # Zero, NaN and subnormals.
    src = bits.astype(np.uint8).view(dtype)
    dst = np.ones_like(src)
    state = np.zeros(link.state_bytes, np.uint8)
    device.run(stream(link, dtype, count, 8), state, src, dst, 8, 8)
    assert dst.tobytes() == src.tobytes()


def test_messages_wait_between_launches_and_a_full_lane_blocks_its_sender():
    link = Channel("int32", lanes=32, depth=4)
    kernel, state = stream(link, "int32", 1, 5), np.zeros(link.state_bytes, np.uint8)
    src = np.arange(5 * 32, dtype=np.int32).reshape(5, 32, 1)
    dst = np.zeros_like(src)
    sim.run(kernel, state, src, dst, 3, 0)
    sim.run(kernel, state, src, dst, 0, 3)
    np.testing.assert_array_equal(dst[:3], src[:3])
    with pytest.raises(SyncError, match="deadlock"):
        sim.run(kernel, state, src, dst, 4, 0)


@pytest.mark.parametrize(("count", "depth"), [(1, 4), (4, 2)])
def test_order_holds_across_the_wrap_and_across_launches(device, count, depth):
    workloads.channel_ring(3, count, depth).run(device, rounds=9)


def test_scalars_and_literals_are_messages(device):
    link = Channel("float32", lanes=1)

    @T.prim_func
    def kernel(state: T.Buffer((link.state_bytes,), "uint8"), data: T.Buffer((2,), "float32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        outbox, inbox = link.sender(state, 0), link.receiver(state, 0)
        outbox.send(0.5)
        outbox.send(data[0] * 2)
        value = T.local_scalar("float32")
        for i in range(2):
            inbox.recv(value)
            data[i] = value

    data = np.float32([3, 0])
    device.run(kernel, np.zeros(link.state_bytes, np.uint8), data)
    assert data.tolist() == [0.5, 6]


@pytest.mark.parametrize(
    ("workload", "scope"), [(workloads.channel_ring, "gpu"), (team_workloads.all_gather, "sys")]
)
def test_no_fence_is_paid_and_no_word_is_wider_than_the_memory_model_makes_atomic(workload, scope):
    kernel = workload(2, count=4).func
    assert_ptx(kernel, "sm_80", in_order=[f"st.relaxed.{scope}.global.v2.u64"], absent=["b128"])
    assert_sass(kernel, "sm_90a", absent=["MEMBAR", "CCTL", "STL"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"depth": 3}, "power of two from 2 up, got 3"),
        ({"depth": 1}, "got 1"),
        ({"lanes": 0}, "lanes must be from 1"),
        ({"count": 1.5}, "count must be an integer"),
        ({"dtype": "float4_e2m1fn"}, "8 to 64 bits"),
        ({"dtype": "real"}, "got 'real'"),
    ],
)
def test_a_bad_layout_is_refused_on_the_host(options, words):
    with pytest.raises(SyncError, match=words):
        Channel(**{"dtype": "float32", "lanes": 32} | options)


SMALL = Channel("float32", lanes=32, count=2, depth=2)


@pytest.mark.parametrize(
    ("body", "rule", "words"),
    [
        (lambda k: Channel("int32", lanes=128).sender(k.words, 0), "bad-argument", "has 4096"),
        (lambda k: SMALL.sender(k.words.ptr_to([2]), 0), "misaligned-access", "got byte 8"),
        (lambda k: SMALL.receiver(k.words, 32), "bad-argument", "from 0 to 31, got 32"),
        (lambda k: SMALL.sender(k.words, 0).send(1.0), "bad-argument", "got 1 x float32"),
        (lambda k: SMALL.receiver(k.words, 0).recv(k.words), "bad-argument", "local buffer"),
        (lambda k: SMALL.exchange(k.peers, 0, k.tid, offset=8), "bad-argument", "multiple of 16"),
    ],
)
def test_misuse_is_refused_while_tracing(body, rule, words):
    refused(body, rule, words)
