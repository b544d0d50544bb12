import pytest
from tvm.script import tirx as T

import tirx_sync
from support.checking import expect


def trading(threads=384, low=40, high=232, **attributes):
    attributes = {f"tirx.{name}": value for name, value in attributes.items()}

    @T.prim_func
    def trade(out: T.Buffer((threads,), "int32")):
        T.device_entry()
        if len(attributes) > 0:
            T.attr(attributes)
        T.cta_id([1])
        tid = T.thread_id([threads])
        if tid < 128:
            T.ptx.setmaxnreg(False, low)
        else:
            T.ptx.setmaxnreg(True, high)
        out[tid] = tid

    return trade


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_it_reaches_the_machine_code(arch):
    code = tirx_sync.emit(trading(), arch)
    assert code.sass.count("USETMAXREG") == 2
    assert code.resources.registers == 168


def test_a_kernels_own_bounds_stay():
    two_blocks = trading(256, high=216, launch_bounds_min_blocks_per_sm=2)
    assert tirx_sync.emit(two_blocks, "sm_90a").resources.registers == 128
    assert tirx_sync.emit(trading(256, max_registers=136), "sm_90a").resources.registers == 136


def test_asking_for_more_than_the_block_has_is_a_warning():
    expect(trading(), None)
    expect(trading(low=48), "setmaxnreg", "65536 registers", on="high", severity="warning")
