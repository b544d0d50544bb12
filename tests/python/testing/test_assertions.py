import re

import pytest
from tvm.script import tirx as T

from support.stock_kernels import calling, reverse
from tirx_sync import SyncError
from tirx_sync.testing import assert_cuda, assert_ptx, assert_sass, listing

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
