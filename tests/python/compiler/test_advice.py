import linecache

import pytest
import tvm
from tvm.script import tirx as T

import tirx_sync
from support.advised_kernels import multiply, spilling, stock_setmaxnreg
from tirx_sync.toolchain import advice


def said(kernel, arch="sm_90a"):
    with tirx_sync.options(check="off"):
        findings = tirx_sync.emit(kernel, arch).findings
    assert {finding.severity for finding in findings} <= {"warning"}
    return [(f.rule, linecache.getline(f.location.file, f.location.line).strip()) for f in findings]


def test_a_call_serializes_the_mmas_and_the_cache_remembers():
    for _ in range(2):
        assert said(multiply("print")) == [("wgmma-serialized", 'T.cuda.printf("left over")')]
    assert said(multiply()) == []


def test_reading_an_accumulator_in_flight_is_reported_at_a_line():
    found = said(multiply("read"))
    assert found
    for rule, line in found:
        assert rule.startswith("wgmma-") and ("acc" in line or "wgmma" in line)


def test_a_dropped_setmaxnreg_and_a_spill():
    ((rule, line),) = said(stock_setmaxnreg)
    assert rule == "setmaxnreg-ignored" and "setmaxnreg.dec" in line
    ((rule, line),) = said(spilling)
    assert rule == "register-spill" and line


def test_a_kernel_or_a_line_can_silence_it():
    assert said(multiply("wanted")) == []
    assert said(multiply("print", ignore=["wgmma-serialized"])) == []


def test_one_kernels_ignore_does_not_cover_another():
    quiet = multiply("print", ignore=["wgmma-serialized", "register-spill"])
    module = tvm.IRModule({"kernel": quiet, "spilling": spilling})
    assert [rule for rule, _ in said(module)] == ["register-spill"]


def test_advice_that_has_no_rule_of_its_own_is_kept():
    log = "ptxas info    : Used 4 registers\nptxas warning : Something new"
    cuda = 'extern "C" __global__ void k() {}'
    ((finding, kernel),) = advice.read(log, cuda, "sm_90", lambda: cuda)
    assert (finding.rule, finding.message, kernel) == ("ptxas-advice", "ptxas: Something new", "k")


def test_a_function_that_no_kernel_calls_gets_no_advice():
    cuda = """extern "C" {
    __device__ __noinline__ void inner(int* p) { *p = 1; }
    __device__ __noinline__ void outer(int* p) { inner(p); *p += 2; }
    __device__ __noinline__ void unused(int* p) { *p = 3; }
    __global__ void k(int* p) { outer(p); } }"""
    spill = "Function properties for {}\n 8 bytes spill stores, 8 bytes spill loads\n"
    log = spill.format("inner") + spill.format("unused")
    ((finding, _),) = advice.read(log, cuda, "sm_90", lambda: cuda, ["-rdc=true"])
    assert finding.message.startswith("inner spills")


@pytest.mark.parametrize("pooled", [True, False])
def test_dynamic_shared_memory_is_reported_for_each_kernel(pooled):
    @T.prim_func
    def two(out: T.Buffer((32,), "int32")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        if pooled:
            pool = T.SMEMPool()
            tile = pool.alloc((50_000,), "int32")
            pool.commit()
            out[tid] = tile[tid]
        else:
            plain = T.alloc_buffer((50_000,), "int32", scope="shared.dyn")
            out[tid] = plain[tid]

    code = tirx_sync.emit(tvm.IRModule({"two": two, "other": stock_setmaxnreg}), "sm_90a")
    sizes = [each.dynamic_shared_bytes for each in code.resources_by_kernel.values()]
    assert sorted(sizes) == [0, 200_000]
    assert code.resources.dynamic_shared_bytes == 200_000
