import pytest
import tvm
from tvm.script import tirx as T

import tirx_sync
from tirx_sync import Channel, GridBarrier, Pipeline, SyncError


@pytest.mark.parametrize(
    "too_early",
    [
        lambda _: Pipeline(2, producer="tma", consumer="threads", consumers=32),
        GridBarrier,
        lambda words: Channel("int32", lanes=1).sender(words, 0),
        lambda words: T.evaluate(T.ptx.red(words, 1)),
    ],
)
def test_device_code_ahead_of_the_kernel_is_refused_at_its_line(too_early):
    def make(words):
        too_early(words)

    @T.prim_func
    def kernel(words: T.Buffer((1024,), "uint32")):
        make(words)
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        T.ptx.red(words, 1)

    with pytest.raises(SyncError, match=r"(?s)make\(words\).*after T.device_entry"):
        tvm.compile(kernel, {"kind": "cuda", "arch": "sm_90a"}, tir_pipeline="tirx")


def test_a_users_helper_is_not_taken_for_ours_by_its_name():
    def findings(name):
        source = f"__device__ void {name}(int* flag) {{ *flag = 0; }}"

        @T.prim_func
        def kernel(flag: T.Buffer((1,), "int32")):
            T.device_entry()
            T.cta_id([1])
            T.thread_id([32])
            slot = T.shared_scalar("uint32")
            if name != "":
                T.cuda.func_call(name, flag.data, source_code=source)
            T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=32)
            T.cuda.cta_sync()
            if flag[0] == 0:
                T.ptx.tcgen05.dealloc(slot, n_cols=32)

        return [finding.rule for finding in tirx_sync.check(kernel, "sm_100a")]

    assert findings("") == ["tmem-leak"]
    assert findings("clear") == findings("tirx_sync_clear") == []
