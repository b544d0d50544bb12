import contextlib
import warnings

import pytest
import tvm
from tvm.script import tirx as T

import tirx_sync
from support.checking import alloc, expect
from tirx_sync.intrinsics.kernel import strict_tmem


def leaky(*, stock=False, strict=False, ignore=None, grows=False):
    @T.prim_func
    def kernel():
        if ignore is not None:
            T.func_attr({"tirx_sync.ignore": ignore})
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        slot = T.shared_scalar("uint32")
        if strict:
            T.evaluate(strict_tmem())
        if stock:
            T.evaluate(alloc(slot))
        else:
            T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=32)
        if grows:
            T.ptx.tcgen05.dealloc(slot, n_cols=32)
            T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=64)
            T.ptx.tcgen05.dealloc(slot, n_cols=64)

    return kernel


def compile_and_list(kernel, **options):
    """The rules that ``tvm.compile`` warns of, and those that it raises."""
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_100a"})
    with warnings.catch_warnings(record=True) as caught, tirx_sync.options(**options):
        warnings.simplefilter("always")
        try:
            tvm.compile(tvm.IRModule({"main": kernel}), target=target, tir_pipeline="tirx")
            raised = []
        except tirx_sync.SyncError as error:
            raised = [finding.rule for finding in error.findings]
    ours = [each.message for each in caught if each.category is tirx_sync.SyncWarning]
    return [warning.finding.rule for warning in ours], raised


@pytest.mark.parametrize(
    "switches, options, warned, raised",
    [
        ({}, {}, ["tmem-leak"], []),
        ({}, {"check": "error"}, [], ["tmem-leak"]),
        ({}, {"check": "off"}, [], []),
        ({"stock": True}, {}, [], []),
        ({"ignore": ["tmem-leak"]}, {"check": "error"}, [], []),
        ({"grows": True}, {"check": "error"}, ["tmem-growing-size"], []),
        ({"strict": True}, {}, [], ["tmem-leak"]),
        ({"strict": True}, {"check": "off"}, [], []),
        ({"strict": True, "grows": True}, {}, ["tmem-growing-size"], []),
    ],
    ids=str,
)
def test_compile_warns_raises_or_keeps_quiet(switches, options, warned, raised):
    assert compile_and_list(leaky(**switches), **options) == (warned, raised)


@pytest.mark.parametrize(
    "ignore, rule", [("tmem-leak", None), (["tmem-leak"], None), (["plain-spin"], "tmem-leak")]
)
def test_only_the_named_rules_are_silenced(ignore, rule):
    expect(leaky(ignore=ignore), rule)


def test_a_misspelt_rule_is_refused():
    with pytest.raises(tirx_sync.SyncError, match="'tmem-leek', which is not a rule"):
        tirx_sync.check(leaky(ignore=["tmem-leek"]), "sm_100a")


def test_a_target_that_lacks_an_intrinsic_is_a_finding():
    (finding,) = tirx_sync.check(leaky(), "sm_90a")
    assert (finding.rule, finding.severity) == ("unsupported-target", "error")


@pytest.mark.parametrize("threads, rule", [(64, None), (128, "divergent-barrier")])
def test_each_launch_of_a_function_has_its_own_block(threads, rule):
    @T.prim_func
    def kernel():
        with T.launch_thread("threadIdx.x", threads) as tx:
            if tx < 64:
                T.cuda.cta_sync()
        for ty in T.thread_binding(2, "threadIdx.y"):
            for lane in T.thread_binding(32, "threadIdx.x"):
                if ty * 32 + lane < 64:
                    T.tvm_storage_sync("shared")

    expect(kernel, rule, on="cta_sync")


@pytest.mark.parametrize("depth, rules", [(20, []), (400, ["too-deep"])])
def test_a_kernel_too_deep_to_check_is_a_warning(depth, rules):
    def nest(n):
        with contextlib.ExitStack() as frames:
            for bound in range(depth):
                frames.enter_context(T.If(n > bound))
                frames.enter_context(T.Then())
            T.evaluate(T.cuda.cta_sync())

    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        nest(n)

    findings = tirx_sync.check(kernel, "sm_100a")
    assert [finding.rule for finding in findings if finding.severity == "warning"] == rules


@pytest.mark.parametrize("where, rule", [("host", None), ("device", None), (None, "tmem-leak")])
def test_an_assertion_rules_an_input_out(where, rule):
    @T.prim_func
    def kernel(n: T.int32):
        if where == "host":
            assert n > 0, "n is positive"
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        slot = T.shared_scalar("uint32")
        if where == "device":
            assert n > 0, "n is positive"
        T.evaluate(alloc(slot))
        if n > 0:
            T.ptx.tcgen05.dealloc(slot, n_cols=64)

    expect(kernel, rule)
