"""Whatever bits a descriptor or a tensor map holds, the simulator runs or faults, and survives."""

import random

import numpy as np
import pytest

from support.tmem_rig import HEADER
from tirx_sync import SyncError, sim

pytestmark = pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")

TRIALS = 150
COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bar];"
SCALES = "[%d+400], [%d+420]"


def kernel(body):
    return f"""{HEADER.format(arch="sm_103a")}
.extern .shared .align 1024 .b8 tile[];
.visible .entry kernel(.param .align 64 .b8 map[128], .param .u64 a, .param .u64 b,
                       .param .u64 zeros, .param .u32 shape, .param .u32 d) {{
.shared .align 8 .b64 bar; .shared .align 8 .b64 full; .shared .align 4 .b32 slot;
.reg .b64 %map, %a, %b, %zeros; .reg .b32 %shape, %d, %lane; .reg .pred %p;
mov.u64 %map, map; cvta.param.u64 %map, %map; ld.param.u64 %a, [a]; ld.param.u64 %b, [b];
ld.param.u64 %zeros, [zeros]; ld.param.u32 %shape, [shape]; ld.param.u32 %d, [d];
tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [slot], 512;
mov.u32 %lane, %laneid; setp.ne.u32 %p, %lane, 0; @%p bra done;
mbarrier.init.shared.b64 [bar], 1; mbarrier.init.shared.b64 [full], 1; {body} {COMMIT}
wait: mbarrier.try_wait.parity.shared.b64 %p, [bar], 0; @!%p bra wait;
done: tcgen05.dealloc.cta_group::1.sync.aligned.b32 0, 512;
}}"""


def test_a_commit_to_a_shared_address_without_its_state_space_arrives_with_a_note():
    commit = COMMIT.replace(".shared::cluster", "").replace("[bar]", "[%a]")
    ptx = kernel("mov.u64 %a, bar;").replace(COMMIT, commit)
    report = sim.run_ptx(ptx, bytes(128), 0, 0, 0, 0, 0, grid=1, block=32)
    assert any("takes a generic one" in note and "Triton" in note for note in report.notes)


def flipped(rng, value, width):
    for _ in range(rng.randrange(3)):
        value ^= 1 << rng.randrange(width)
    return value


def outcomes(body, arguments):
    """Whether each trial ran. ``arguments(rng, machine)`` gives its parameters."""
    ptx, rng, ran = kernel(body), random.Random(body), set()
    for _ in range(TRIALS):
        machine = sim.Machine(strict=False)
        machine.launch_ptx(ptx, *arguments(rng, machine), grid=1, block=32, smem=96 * 1024)
        try:
            machine.synchronize()
            ran.add(True)
        except SyncError:
            ran.add(False)
    return ran


@pytest.mark.parametrize(
    ("form", "operands", "types"),
    [
        ("kind::f16", "%a, %b, %shape, 1", 0x10),
        ("kind::f8f6f4.ws", "[%d+300], %b, %shape, 1, %zeros", 0x11690),
        ("kind::tf32.ws", "%a, %b, %shape, 0, %zeros", 0x910),
        ("kind::mxf4nvf4.block_scale.block16", f"%a, %b, %shape, {SCALES}, 1", 0x80000480),
    ],
)
def test_mutated_mma_descriptors(form, operands, types):
    matrix = 2 << 61 | 1 << 46 | 64 << 32 | 64 << 16 | 128

    def arguments(rng, _):
        shape = flipped(rng, types | 8 << 24 | rng.choice([8, 16, 32]) << 17, 32)
        a, b = (flipped(rng, matrix, 64) for _ in "ab")
        return bytes(128), a, b, rng.getrandbits(64), shape, flipped(rng, 0, 10)

    body = f"tcgen05.mma.cta_group::1.{form} [%d], {operands};"
    assert outcomes(body, arguments) == {False, True}


@pytest.mark.parametrize(
    "copy",
    [
        "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes "
        "[tile], MAP, [full];",
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group MAP, [tile];",
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group MAP, [tile];",
    ],
)
def test_mutated_tensor_maps(copy):
    array = np.zeros((3, 5, 128), np.uint32)

    def arguments(rng, machine):
        valid = sim.TensorMap(array, (2, 4, 128)).encode(machine.address(array))
        words = np.frombuffer(valid, np.uint32).copy()
        for _ in range(2):
            words[rng.randrange(16)] ^= 1 << rng.choice([0, 1, 2, 3, rng.randrange(32)])
        return words.tobytes(), 0, 0, 0, rng.choice([0, 1, 4, -1, 2**31 - 1]), 0

    body = copy.replace("MAP", "[%map, {0, %shape, 1}]")
    assert outcomes(body, arguments) == {False, True}
