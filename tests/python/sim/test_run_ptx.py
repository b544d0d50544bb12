"""What run_ptx makes of its arguments, of bad PTX and of bad addresses."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from support.snippet import HEADER, fault, repeat, run, source
from tirx_sync import SyncError, sim
from tirx_sync.toolchain import nvidia

SM90 = HEADER.format(arch="sm_90")


def echo(declaration, value, size):
    """The bytes that a kernel sees in a parameter."""
    copy = "".join(f"ld.param.b8 v, [x+{i}]; st.global.b8 [p+{i}], v;" for i in range(size))
    ptx = f"""{SM90} .entry k(.param .u64 .ptr .global .align 1 out, .param {declaration}) {{
    .reg .b16 v; .reg .b64 p; ld.param.u64 p, [out]; {copy} }}"""
    out = np.zeros(size, np.uint8)
    sim.run_ptx(ptx, out, value, grid=1, block=1)
    return out.tobytes()


@pytest.mark.parametrize(
    "declaration, value, expected",
    [
        (".u32 x", -2, np.int32(-2)),
        (".u32 x", np.int64(2**32 - 1), np.uint32(2**32 - 1)),
        (".u8 x", True, np.uint8(1)),
        (".f32 x", 3, np.float32(3)),
        (".b32 x", 0.1, np.float32(0.1)),
        (".b32 x", np.float32(0.1), np.float32(0.1)),
        (".f64 x", np.float32(0.5), np.float64(0.5)),
        (".u64 x", None, np.uint64(0)),
        (".align 2 .b8 x[2]", np.float16(1.5), np.float16(1.5)),
        (".align 8 .b8 x[12]", b"twelve bytes", np.frombuffer(b"twelve bytes", np.uint8)),
    ],
)
def test_an_argument_takes_its_parameters_type(declaration, value, expected):
    assert echo(declaration, value, expected.nbytes) == expected.tobytes()


@pytest.mark.parametrize(
    "declaration, value, error, text",
    [
        (".u32 x", 2**32, ValueError, "cannot hold 4294967296"),
        (".u32 x", 1.5, TypeError, "cannot hold 1.5"),
        (".f32 x", 1e300, ValueError, "cannot hold 1e\\+300"),
        (".u32 x", np.zeros(4), TypeError, "cannot hold a pointer"),
        (".u64 x", [1, 2], TypeError, "cannot hold"),
        (".u64 x", "text", TypeError, "cannot hold"),
        (".u64 x", np.zeros((4, 4)).T, ValueError, "contiguous"),
        (".u64 x", np.zeros(4)[::-1], ValueError, "negative stride"),
        (".u64 x", np.zeros(4, object), TypeError, "must hold numbers"),
        (".u64 x", np.zeros(4, ">u4"), TypeError, "byte order"),
        (".b8 x[12]", b"short", ValueError, "must have 12 bytes"),
    ],
)
def test_a_wrong_argument_is_refused_by_position(declaration, value, error, text):
    with pytest.raises(error, match=f"argument 1 .*{text}"):
        echo(declaration, value, 1)


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"block": 0}, ValueError, "block must be in 1"),
        ({"block": 1.0}, TypeError, "block must be an integer"),
        ({"block": (1, 1, 1, 1)}, ValueError, "1 to 3 dimensions"),
        ({"block": (32, 33)}, SyncError, "1 to 1024 threads"),
        ({"grid": 2**30}, SyncError, "1 to 4194304 blocks"),
        ({"grid": (2**31 - 1,) * 3}, SyncError, "a grid must have"),
        ({"grid": 3, "cluster": 2}, SyncError, "not a multiple"),
        ({"grid": 32, "cluster": 32}, SyncError, "1 to 16 blocks"),
        ({"grid": 4, "cluster": 4, "resident_ctas": 2}, SyncError, "does not fit"),
        ({"smem": 228 << 10}, SyncError, "232448 bytes of shared memory"),
        ({"smem": -1}, ValueError, "smem must be in 0"),
        ({"smem": 100_000, "max_memory": 50_000}, SyncError, "memory-limit"),
        ({"kernel": "other"}, ValueError, r"one of the PTX's \['k'\]"),
        ({"seed": -1}, ValueError, "seed must be"),
        ({"max_step": 1}, TypeError, "max_step"),
    ],
)
def test_a_bad_launch_is_refused(options, error, text):
    with pytest.raises(error, match=text):
        sim.run_ptx(SM90 + ".entry k() {}", **{"grid": 1, "block": 1, **options})


@pytest.mark.parametrize(
    "directive, text",
    [
        (".reqntid 64", "requires the block (64, 1, 1)"),
        (".maxntid 16", "allows 16 threads"),
        (".reqnctapercluster 2", "not a multiple of the cluster (2, 1, 1)"),
        (".explicitcluster", "needs a cluster size"),
    ],
)
def test_a_launch_must_meet_the_kernels_directives(directive, text):
    assert text in fault("invalid-launch", "", directives=directive).message


def test_only_the_chosen_kernel_needs_to_be_modelled():
    ptx = SM90 + ".entry good() { ret; } .entry bad() { stacksave.u64 %top; }"
    assert sim.run_ptx(ptx, grid=2, block=64, kernel="good").steps == 4
    with pytest.raises(ValueError, match=r"\['bad', 'good'\]"):
        sim.run_ptx(ptx, grid=1, block=1)
    with pytest.raises(TypeError, match="takes 0 arguments"):
        sim.run_ptx(ptx, 1, grid=1, block=1, kernel="good")


@pytest.mark.parametrize(
    "rule, body, text",
    [
        ("unsupported", "tex.1d.v4.f32.s32 {%r0}, [%d0, {%r1}];", "tex.1d.v4.f32.s32: this instr"),
        ("unsupported", "bar.sync.sideways 0;", "the modifier .sideways"),
        ("unsupported", "bar.sync 0, 32, 1;", "operand 3"),
        ("unsupported", "call %d0;", "indirect calls"),
        ("invalid-ptx", "mov.u32 %r0, %pm0;", "%pm0 is not declared"),
        ("invalid-ptx", "mov.u32 %r8, 0;", "%r8 is not declared"),
        ("invalid-ptx", "mov.u32 %tid.x, 0;", "can only be read"),
        ("invalid-ptx", "mov.u32 5, 0;", "must be a register"),
        ("invalid-ptx", "mov.u32 %r0, %d0;", "%d0 has 64 bits"),
        ("invalid-ptx", "mov.u32 %r0;", "operand 2 is missing"),
        ("invalid-ptx", "{ inner: } bra inner;", "label inner is not defined"),
        ("invalid-ptx", "twice: twice: ret;", "defined twice"),
        ("invalid-ptx", "mov.u32 %r0, 1 / 0;", "divided by zero"),
        ("invalid-ptx", "mov.u32 %r0, 99999999999999999999999;", "expected a number"),
        ("invalid-ptx", "mov.u32 %r0, " + "(" * 10**5, "nested too deeply"),
        ("invalid-ptx", "{" * 10**5, "nested too deeply"),
        ("invalid-ptx", "/* open", "never closed"),
        ("invalid-ptx", "mov.u32 %r0, é;", "unexpected character"),
        ("memory-limit", ".local .b8 big[600000]; st.local.u8 [big], 0;", "local memory"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_ptx_is_refused_with_its_line(rule, body, text):
    line = source("@").splitlines().index("@") + 1
    message = fault(rule, body).message
    assert text in message and f"PTX line {line}:" in message


@pytest.mark.parametrize(
    "before, body, text",
    [
        (".func f() { call f; }", "call f;", "recursion"),
        (".extern .func malloc();", "call malloc;", "external function malloc"),
        (".extern .global .u32 far;", "ld.global.u32 %r0, [far];", "another module"),
        (".tex .u64 image;", "", "the directive .tex"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(before, body, text):
    assert text in fault("unsupported", body, before=before).message


@pytest.mark.parametrize("text", ["", "\0", "hello", ".version 8.0 .target", b"\x7fELF\xff"])
def test_text_that_is_not_ptx_is_refused(text):
    with pytest.raises(SyncError, match="invalid-ptx"):
        sim.run_ptx(text, grid=1, block=1)


@pytest.mark.parametrize(
    "rule, body, text",
    [
        ("out-of-bounds", "ld.global.u32 %r0, [%memory+1024];", "memory[256]"),
        ("out-of-bounds", "st.u32 [%memory+-4], 0;", "memory[-1]"),
        ("out-of-bounds", "mov.u64 %d0, 0; ld.u32 %r0, [%d0];", "null pointer"),
        ("out-of-bounds", "ld.u32 %r0, [%d3];", "no global buffer"),
        ("out-of-bounds", "st.shared.u32 [words+1024], 0;", "shared words + 0x400"),
        ("out-of-bounds", "st.shared.u32 [0], 0;", "shared address 0x0"),
        ("out-of-bounds", ".local .b32 own[4]; st.local.u32 [own+16], 0;", "local address 0x10"),
        ("misaligned-access", "ld.v2.u32 {%r0, %r1}, [%memory+4];", "not aligned to 8"),
        ("misaligned-access", "st.shared.u32 [words+2], 0;", "words + 0x2"),
        ("read-only", "cvta.param.u64 %d0, memory; st.u32 [%d0], 0;", "parameter address 0x8"),
    ],
)
def test_a_bad_address_names_its_buffer(rule, body, text):
    assert text in fault(rule, body, block=1).message


def test_a_global_load_reaches_the_generic_address_of_a_parameter():
    body = "cvta.param.u64 %d0, memory; ld.global.u64 %d1, [%d0]; setp.eq.u64 %p0, %d1, %memory;"
    assert run(body + "selp.u32 %result, 1, 0, %p0;").all()


def test_a_read_only_array_is_never_written():
    frozen = np.frombuffer(bytes(4), np.uint32)
    with pytest.raises(SyncError, match="results is read-only"):
        sim.run_ptx(source("mov.u32 %result, 1;"), frozen, None, grid=1, block=1)
    assert frozen[0] == 0


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
@pytest.mark.parametrize(
    "load", ["ld.shared.u32 %result, [words];", ".local .b32 own; ld.local.u32 %result, [own];"]
)
def test_memory_that_nothing_wrote_reads_as_nan(load):
    assert np.isnan(run(load, strict=False).view(np.float32)).all()


def test_static_shared_memory_starts_on_1024_bytes_and_dynamic_follows_it():
    body = """mov.u32 %r0, bars; mov.u32 %r1, dynamic; @%first st.shared.u32 [dynamic+12], 0;
    selp.u32 %result, %r0, %r1, %first;"""
    addresses = run(body, before=".extern .shared .align 128 .b8 dynamic[];", block=2, smem=16)
    assert addresses.tolist() == [[1024, 1024 + 128]]


def test_ctrl_c_interrupts_a_run():
    program = f"""
import signal
import numpy as np
from tirx_sync import sim
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
out = np.zeros(32, "uint32")
sim.run_ptx({source("")!r}, out, None, grid=1, block=32)
try:
    print("running", flush=True)
    sim.run_ptx({source(repeat(2**32 - 1, ""))!r}, out, None, grid=1, block=32, max_steps=2**62)
except KeyboardInterrupt:
    print("interrupted", sim.run_ptx({source("")!r}, out, None, grid=1, block=32))
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "running\n"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.3)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=20)[0] == "interrupted no findings\n"
        finally:
            child.kill()


FILL = r"""
struct Span { int* first; };
namespace lib {
template <int N> __global__ void fill(Span out) { out.first[threadIdx.x] = N; }
template __global__ void fill<3>(Span);
template __global__ void fill<4>(Span);
}
__global__ void store(int* out) { *out = 5; }
__global__ void store(unsigned* out) { *out = 6; }
__global__ void alone(int* out) { *out = 7; }
"""


@pytest.fixture(scope="module")
def fills():
    return nvidia.compile_ptx(FILL, "sm_90a")


def filled(ptx, kernel="alone", **options):
    out = np.zeros(1, "int32")
    sim.run_ptx(ptx, out, grid=1, block=1, kernel=kernel, **options)
    return out[0]


@pytest.mark.parametrize(
    "name, expected",
    [("fill<4>", 4), ("lib::fill< 3 >", 3), ("store(unsigned int *)", 6), ("_Z5alonePi", 7)],
)
def test_a_kernel_goes_by_its_name_in_cpp(fills, name, expected):
    assert filled(fills, name) == expected


@pytest.mark.parametrize("name, text", [("fill", "any of .*fill<4>"), ("ill<4>", "one of .*alone")])
def test_a_name_that_is_not_one_kernels_is_refused(fills, name, text):
    with pytest.raises(ValueError, match=text):
        filled(fills, name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ptx_may_be_a_file_as_any_editor_saves_it(fills, tmp_path, encoding):
    (path := tmp_path / "fill.ptx").write_text(fills, encoding, newline="\r\n")
    assert filled(path) == filled("\ufeff" + fills) == 7
    with pytest.raises(ValueError, match="pass Path"):
        filled(str(path))


def test_only_an_arch_that_cannot_run_the_ptx_is_refused(fills):
    assert filled(fills, arch="sm_90") == filled(fills.replace("sm_90a", "sm_90"), arch="sm_100a")
    for arch in "sm_80", "sm_100a":
        with pytest.raises(ValueError, match=f"PTX for sm_90a cannot run on arch='{arch}'"):
            filled(fills, arch=arch)


def test_cooperative_groups_have_zeroed_scratch_in_reserved_shared_memory():
    def read(address):
        out = np.ones(1, "uint32")
        ptx = f"""{SM90} .entry k(.param .u64 out) {{ .reg .b32 a; .reg .b64 p;
        {address} ld.shared.u32 a, [a]; ld.param.u64 p, [out]; st.global.u32 [p], a; }}"""
        sim.run_ptx(ptx, out, grid=1, block=1)
        return out[0]

    assert read("mov.u32 a, %reserved_smem_offset_1;") == 0
    for address in "mov.u32 a, %reserved_smem_offset_1; add.u32 a, a, 288;", "mov.u32 a, 256;":
        with pytest.raises(SyncError, match="out-of-bounds"):
            read(address)
