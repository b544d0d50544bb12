import re

import pytest
from tvm.script import tirx as T

import tirx_sync
from support.advised_kernels import multiply, spilling
from support.stock_kernels import calling, reverse
from tirx_sync import SyncError, SyncWarning
from tirx_sync.testing import (
    assert_cuda,
    assert_ptx,
    assert_resources,
    assert_sass,
    listing,
    loops,
    skeleton,
)

ARCH = "sm_90a"

# The barrier, the reduction, and an instruction that `reverse` lacks.
STAGES = [
    pytest.param(assert_cuda, "__syncthreads", "red.release.gpu", "red.relaxed.gpu", id="cuda"),
    pytest.param(assert_ptx, "bar.sync", "red.release.gpu", "red.relaxed.gpu", id="ptx"),
    pytest.param(assert_sass, "BAR.SYNC", "REDG.E.ADD", "REDG.E.MAX", id="sass"),
]


@pytest.mark.parametrize("check, barrier, red, missing", STAGES)
def test_true_expectations_pass(check, barrier, red, missing):
    check(reverse, ARCH, in_order=[barrier, barrier, red], absent=[missing], count={barrier: 2})


@pytest.mark.parametrize("check, barrier, red, missing", STAGES)
def test_each_false_expectation_is_shown_with_its_instructions(check, barrier, red, missing):
    with pytest.raises(AssertionError) as raised:
        check(reverse, ARCH, in_order=[missing, red, barrier], absent=[red], count={barrier: 3})
    absent, misplaced, present, miscounted = re.split(r"\n(?=in the )", str(raised.value))
    assert f"nothing matches {missing!r}" in absent and red in absent.splitlines()[1]
    assert f"no {barrier!r} comes after {red!r}" in misplaced
    assert f"expected none of {red!r}, found 1" in present
    assert f"expected 3 of {barrier!r}, found 2" in miscounted


def test_one_instruction_satisfies_one_step_of_an_order():
    with pytest.raises(AssertionError, match="comes after"):
        assert_ptx(reverse, ARCH, in_order=["bar.sync"] * 3)


@pytest.mark.parametrize("check", [assert_cuda, assert_ptx])
def test_comments_never_match(check):
    kernel = calling('asm volatile("// trap;\\n membar.gl; /* exit; */"); // brkpt')
    check(kernel, ARCH, in_order=["membar.gl"], absent=["trap", "exit", "brkpt", "inline asm"])


@pytest.mark.parametrize("check", [assert_ptx, assert_sass])
def test_the_name_of_a_kernel_never_matches(check):
    check(reverse, ARCH, absent=["reverse"])


def test_text_matches_from_the_start_of_a_word_and_never_inside_a_number():
    absent = ["ared.u32", "add.u3", "red.u32", "bar.*"]
    assert_ptx(reverse, ARCH, absent=absent, count={"red.": 1, "bar.sync  0;": 2})


def test_a_compiled_pattern_is_a_regular_expression():
    assert_ptx(reverse, ARCH, count={re.compile(r"^(ld|st)\.shared"): 2})


def test_a_lone_pattern_is_not_read_as_its_letters():
    with pytest.raises(AssertionError, match="nothing matches 'bad'"):
        assert_cuda(reverse, ARCH, in_order="bad")


def test_cuda_helpers_count_where_they_are_called():
    @T.prim_func
    def fences(A: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        T.ptx["fence.sc.gpu"]()
        T.ptx["fence.sc.sys"]()
        T.ptx["fence.sc.gpu"]()

    order = ["fence.sc.gpu", "fence.sc.sys", "fence.sc.gpu"]
    assert_cuda(fences, ARCH, in_order=order, count={"fence.sc.gpu": 2})


def test_ptx_that_ptxas_refuses_does_not_pass():
    with pytest.raises(SyncError, match="ptxas refuses"):
        assert_ptx(calling('asm volatile("bar.sink 0;");'), ARCH, in_order=["bar.sink"])


@pytest.mark.parametrize(
    "expectation, error",
    [
        ({"absent": [" "]}, ValueError),
        ({"in_order": [3]}, TypeError),
        ({"count": {"bar": -1}}, ValueError),
        ({"count": {"bar": "2"}}, ValueError),
    ],
)
def test_a_meaningless_expectation_is_refused(expectation, error):
    with pytest.raises(error, match="must"):
        assert_cuda(reverse, ARCH, **expectation)


def test_a_ptx_listing_has_whole_instructions_without_labels_or_directives():
    ptx = """
    .extern .func (.param .b32 r) vprintf(.param .b64 a);
    .global .u32 table[2] = {1, 2};
    .visible .entry k(.param .u64 k_param_0) .maxntid 1, 1, 1 {
        .reg .pred p;
        .loc 1 2 0
        { again: @!p tcgen05.wait::ld.sync.aligned; }
        ld.v2.u32 {%r1,
                   %r2}, [%rd1]; ret;
    }"""
    expected = ["@!p tcgen05.wait::ld.sync.aligned", "ld.v2.u32 {%r1, %r2}, [%rd1]", "ret"]
    assert listing.ptx(ptx) == expected


@T.prim_func
def nested(data: T.Buffer((64,), "int32"), n: T.int32):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([64])
    bar = T.alloc_shared((1,), "uint64")
    T.ptx.mbarrier.init(bar, 64)
    for _ in T.serial(n, annotations={"disable_unroll": True}):
        T.ptx.fence("sc", "gpu")
        for step in T.serial(data[0], annotations={"disable_unroll": True}):
            data[tid] += 1
            T.ptx.mbarrier.arrive(bar)
            T.ptx.mbarrier.wait(bar, step % 2)
            T.ptx.bar.sync(1, 64)
        T.ptx.red(data.ptr_to([0]), 1)
    T.ptx.mbarrier.wait(bar, 0)
    T.ptx.mbarrier.inval(bar)


@pytest.mark.parametrize(
    "check, barrier, fence, wait, outside",
    [
        (assert_cuda, "bar.sync", "fence.sc", "mbarrier.try_wait", "mbarrier.inval"),
        (assert_ptx, "bar.sync", "fence.sc", "mbarrier.try_wait", "mbarrier.inval"),
        (assert_sass, "BAR.SYNC", "MEMBAR.SC", "TRYWAIT", "SYNCS.CCTL"),
    ],
)
def test_within_takes_the_innermost_loop_of_a_match(check, barrier, fence, wait, outside):
    with tirx_sync.options(check="off"):
        check(nested, ARCH, within=barrier, in_order=[wait], absent=[fence, outside])
        check(nested, ARCH, within=fence, count={barrier: 1, fence: 1}, absent=[outside])
        with pytest.raises(AssertionError, match=f"within the loop of '{fence}', expected none"):
            check(nested, ARCH, within=fence, absent=[barrier])
        with pytest.raises(AssertionError, match="no loop holds"):
            check(nested, ARCH, within=outside)
        with pytest.raises(AssertionError, match="nothing matches 'absent'"):
            check(nested, ARCH, within="absent")


def test_a_loop_is_read_from_its_entry_though_its_end_comes_first_in_the_text():
    @T.prim_func
    def rotated(data: T.Buffer((3,), "int32"), n: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([64])
        while True:
            T.ptx.bar.sync(1, 64)
            if data[1] == 3:
                T.ptx.fence("sc", "gpu")
            T.ptx.bar.sync(2, 64)
            if data[0] == n:
                break
            T.ptx.red(data.ptr_to([2]), 1)

    assert_ptx(rotated, ARCH, within="red.", in_order=["bar.sync", "fence.sc", "red."])
    with pytest.raises(AssertionError, match="comes after"):
        assert_ptx(rotated, ARCH, within="red.", in_order=["red.", "fence.sc"])


def test_a_slow_path_that_branches_back_makes_no_loop_of_what_it_passes():
    code = listing.sass(
        """
        /*00*/ SYNCS.TRYWAIT P0 ;
        /*10*/ @!P0 BRA `(.L_x_1) ;
.L_x_0:
        /*20*/ HGMMA ;
        /*30*/ EXIT ;
.L_x_1:
        /*40*/ SYNCS.TRYWAIT P0 ;
        /*50*/ @!P0 BRA `(.L_x_1) ;
        /*60*/ BRA `(.L_x_0) ;
.L_x_2:
        /*70*/ BRA `(.L_x_2);
"""
    )
    assert [loop.body for loop in loops.around(code.successors, range(8))] == [{4, 5}]


def test_a_count_may_be_a_range():
    assert_ptx(reverse, ARCH, count={"bar.sync": range(2, 3), "trap": range(2)})
    with pytest.raises(AssertionError, match=r"expected 0 to 1 of 'bar\.sync', found 2"):
        assert_ptx(reverse, ARCH, count={"bar.sync": range(2)})
    with pytest.raises(ValueError, match="must"):
        assert_ptx(reverse, ARCH, count={"bar.sync": range(2, 2)})


def test_a_budget_lists_everything_that_exceeds_it():
    assert_resources(reverse, ARCH, registers=32, shared_bytes=512, spill_bytes=0, stack_bytes=0)
    with pytest.raises(AssertionError, match="shared_bytes is 512, and the budget is 511"):
        assert_resources(reverse, ARCH, shared_bytes=511)
    with pytest.warns(SyncWarning, match="register-spill"), pytest.raises(AssertionError) as raised:
        assert_resources(spilling, ARCH, registers=32, spill_bytes=0, stack_bytes=0, shared_bytes=0)
    assert re.findall(r": (\w+) is", str(raised.value)) == [
        "registers",
        "spill_bytes",
        "stack_bytes",
    ]
    with pytest.raises(ValueError, match="must have one of"):
        assert_resources(reverse, ARCH)


@pytest.mark.parametrize("check", [assert_ptx, assert_sass, skeleton])
def test_an_assertion_passes_on_the_advice_of_ptxas(check):
    with pytest.warns(SyncWarning, match="wgmma-serialized"):
        check(multiply("print"), ARCH)


def test_a_skeleton_has_the_loops_and_the_constants_and_no_registers():
    with tirx_sync.options(check="off"):
        text = skeleton(nested, ARCH)
    lines = [re.sub(r"(\.\w+)\.\S+", r"\1", line) for line in text.splitlines()]
    assert lines == [
        "nested_kernel:",
        "  mbarrier.init _, 64",
        "  loop:",
        "    fence.sc",
        "    loop:",
        "      mbarrier.arrive",
        "      loop:",
        "        mbarrier.try_wait _, _, _, 10000000",
        "      bar.sync 1, 64",
        "    red.relaxed _, 1",
        "  loop:",
        "    mbarrier.try_wait _, _, 0, 10000000",
        "  mbarrier.inval",
    ]
