import numpy as np
import pytest
import tvm

import tirx_sync
from support.stock_kernels import reverse
from tirx_sync import sim, testing
from tirx_sync.arch import Arch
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
