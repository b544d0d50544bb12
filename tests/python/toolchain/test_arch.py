import re

import numpy as np
import pytest
import tvm

import tirx_sync
from support.stock_kernels import reverse
from tirx_sync import SyncError, sim, testing
from tirx_sync.arch import CHIPS, Arch
from tirx_sync.compiler import cuda_source
from tirx_sync.toolchain import nvidia

ARRAYS = np.zeros(128, "int32"), np.zeros(1, "uint32")
ENTRIES = {
    "check": lambda arch: tirx_sync.check(reverse, arch),
    "lower": lambda arch: tirx_sync.lower(reverse, arch),
    "emit": lambda arch: tirx_sync.emit(reverse, arch),
    "assert_cuda": lambda arch: testing.assert_cuda(reverse, arch, absent=["trap"]),
    "find_device": lambda arch: testing.find_device("sm_90", arch),
    "Machine": lambda arch: sim.Machine(arch=arch),
    "run": lambda arch: sim.run(reverse, *ARRAYS, arch=arch),
    "explore": lambda arch: sim.explore(reverse, *ARRAYS, arch=arch),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("arch", ["sm_999a", "sm_95", "sm_80a", "sm_90f"])
def test_a_target_that_no_gpu_has_is_refused(entry, arch):
    with pytest.raises(ValueError, match=f"'{arch}' is no known target; there are sm_"):
        ENTRIES[entry](arch)


def test_every_chip_that_nvrtc_has_is_known():
    _, chips = nvidia.load_nvrtc().nvrtcGetSupportedArchs()
    assert [Arch.parse(f"sm_{chip}").sm for chip in chips] == chips


def test_tvm_still_compiles_for_a_chip_that_the_plugin_does_not_know():
    assert isinstance(cuda_source.build(reverse, "sm_130")[0], tvm.runtime.Module)


TRAITS = {
    "shared_per_sm": "max_shared_memory_per_multiprocessor",
    "shared_per_block": "max_shared_memory_per_block_optin",
    "reserved_shared": "reserved_shared_memory_per_block",
    "static_shared": "max_shared_memory_per_block",
    "threads_per_sm": "max_threads_per_multiprocessor",
    "threads_per_block": "max_threads_per_block",
    "blocks_per_sm": "max_blocks_per_multiprocessor",
    "registers_per_sm": "max_registers_per_multiprocessor",
}


def test_each_chips_limits_are_those_of_cccl():
    headers = (folder / "cccl/cuda/__device/arch_traits.h" for folder in nvidia.find_headers())
    text = "".join(header.read_text() for header in headers if header.is_file())
    chips = sorted({int(sm) for sm in re.findall(r"arch_traits<arch_id::sm_(\d+)>", text)})
    if not chips:
        pytest.skip("needs the CCCL of CUDA 13.1 or later, which has cuda::arch_traits")
    checks = (
        f"static_assert(cuda::arch_traits<cuda::arch_id::sm_{sm}>().{trait}"
        f' == {getattr(CHIPS[sm], field)}, "{field} of sm_{sm}");'
        for sm in chips
        for field, trait in TRAITS.items()
    )
    source = "\n".join(["#include <cuda/__device/arch_traits.h>", *checks])
    assert {75, 90, 100, 120} <= set(chips)
    assert ".target" in nvidia.compile_ptx(source, "sm_90")


@pytest.mark.parametrize(
    ("sm", "threads", "smem", "fit"),
    [
        (75, 32, 32 << 10, 2),  # It reserves no shared memory.
        (75, 512, 0, 2),
        (87, 32, 163 << 10, 1),
        (89, 32, 0, 24),
        (90, 32, 113 << 10, 2),
        (90, 32, (113 << 10) + 1, 1),
        (107, 128, 0, 8),
        (110, 512, 0, 3),
        (120, 32, 0, 24),
    ],
)
def test_the_simulator_fits_as_many_blocks_on_an_sm_as_the_chip(sm, threads, smem, fit):
    ptx = f".version 9.0 .target sm_{sm} .address_size 64 .entry k() {{ ret; }}"
    launch = {"block": threads, "cooperative": True, "sm_count": 1}
    sim.run_ptx(ptx, grid=fit, smem=smem, **launch)
    with pytest.raises(SyncError, match=f"only {fit} can be resident"):
        sim.run_ptx(ptx, grid=fit + 1, smem=smem, **launch)
    with pytest.raises(SyncError, match=f"may have {CHIPS[sm].shared_per_block} bytes"):
        sim.run_ptx(ptx, grid=1, smem=CHIPS[sm].shared_per_block + 1, **launch)
