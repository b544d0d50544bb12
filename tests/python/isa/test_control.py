"""Branches, calls, special registers, printf and traps."""

import numpy as np
import pytest

from support.snippet import HEADER, SEEDS, fault, only, repeat, run, source
from tirx_sync import sim

THREADS = np.arange(32)


def test_each_lane_follows_its_own_path(run_sound):
    def collatz_steps(n):
        return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)

    body = """add.u32 %r0, %thread, 1;
    top: setp.eq.u32 %p0, %r0, 1; @%p0 bra done;
    add.u32 %result, %result, 1; and.b32 %r1, %r0, 1; setp.eq.u32 %p1, %r1, 1; @%p1 bra odd;
    shr.u32 %r0, %r0, 1; bra top;
    odd: mad.lo.u32 %r0, %r0, 3, 1; bra top;
    done:"""
    assert run_sound(body, block=70)[0].tolist() == [collatz_steps(n) for n in range(1, 71)]


def test_lanes_of_one_warp_take_turns_at_a_lock():
    """As the ISA promises. It must stay off a GPU: ptxas 13.0 reconverges the warp inside the
    critical section, and an H100 then hangs.
    """
    body = """retry: atom.acquire.gpu.cas.b32 %r0, [%memory], 0, 1;
    setp.ne.u32 %p0, %r0, 0; @%p0 bra retry;
    ld.u32 %r1, [%memory+4]; add.u32 %r1, %r1, 1; st.u32 [%memory+4], %r1;
    st.release.gpu.u32 [%memory], 0; barrier.sync 0; ld.u32 %result, [%memory+4];"""
    for seed in SEEDS:
        assert (run(body, block=64, seed=seed) == 64).all()


@pytest.mark.parametrize("poll", ["ld.acquire.cta", "atom.acquire.cta.add"])
def test_a_spinning_lane_lets_a_later_one_run(run_sound, poll):
    operand = ", 2" if "atom" in poll else ""  # It changes memory, so it never dozes.
    spin = f"""spin: {poll}.u32 %r0, [%memory]{operand};
    and.b32 %result, %r0, 1; setp.eq.u32 %p0, %result, 0; @%p0 bra spin;"""
    body = only("eq %lane, 0", spin) + only("eq %lane, 9", "red.release.cta.or.b32 [%memory], 1;")
    assert run_sound(body)[0].tolist() == [1] + [0] * 31


def test_paths_merge_where_they_join():
    body = only("lt %lane, 5", repeat(20, "")) + "activemask.b32 %result;"
    for seed in SEEDS:
        assert (run(body, seed=seed) == 0xFFFFFFFF).all()


def test_a_value_survives_a_loop_whose_temporaries_reuse_rows(run_sound):
    late_use = only("eq i, 4", "add.u32 %result, %result, %r5;")
    early_write = only("eq i, 1", "mul.lo.u32 %r5, %thread, 7;")
    noise = (
        "{ .reg .b32 t<3>; mul.lo.u32 t0, i, 3; add.u32 t1, t0, 1; add.u32 %result, %result, t1; }"
    )
    assert (run_sound(repeat(6, noise + late_use + early_write + noise)) == 102 + 7 * THREADS).all()


def test_an_indexed_branch_follows_its_table(run_sound):
    body = """rem.u32 %r0, %lane, 3; table: .branchtargets one, two, three; brx.idx %r0, table;
    one: add.u32 %result, %result, 1; two: add.u32 %result, %result, 10; three:"""
    assert (run_sound(body) == np.array([11, 10, 0])[THREADS % 3]).all()
    assert "index 3" in fault("out-of-bounds", body.replace("%lane, 3", "%lane, 4")).message


def test_calls_nest_return_early_and_obey_guards(run_sound):
    functions = """
    .func (.reg .b32 y) double(.reg .b32 x) { add.u32 x, x, x; mov.u32 y, x; }
    .func (.param .b32 out) clamp(.param .b32 in) {
      .reg .b32 v, w; .reg .pred big; ld.param.b32 v, [in]; st.param.b32 [out], 99;
      setp.gt.u32 big, v, 20; @big ret;
      call (w), double, (v); add.u32 w, w, v; st.param.b32 [out], w; ret;
    }"""
    body = """{ .param .b32 a; .param .b32 b; st.param.b32 [a], %lane;
    call (b), clamp, (a); ld.param.b32 %result, [b]; }
    setp.lt.u32 %p0, %lane, 4; @%p0 call (%result), double, (%result);"""
    expected = np.where(THREADS > 20, 99, 3 * THREADS) * np.where(THREADS < 4, 2, 1)
    assert (run_sound(body, before=functions) == expected).all()


def test_module_variables_start_with_their_initializers(run_sound):
    variables = """.const .align 4 .u32 table[4] = {5, 1 << 4, -1};
    .global .align 4 .u32 cell[2] = {0, 42}; .global .align 8 .u64 link = generic(cell) + 4;"""
    body = """mov.u64 %d0, table; and.b32 %r0, %lane, 3; mad.wide.u32 %d0, %r0, 4, %d0;
    ld.const.u32 %r1, [%d0]; ld.global.u64 %d1, [link]; ld.u32 %r2, [%d1];
    add.u32 %result, %r1, %r2;"""
    assert run_sound(body, before=variables)[0, :4].tolist() == [47, 58, 41, 42]


def test_literals_and_vector_registers_read_as_ptx_defines(run_sound):
    body = """.reg .v2 .b32 pair; .reg .f32 x; mov.u32 pair.x, 010 + 0b11 * 2;
    mov.u32 pair.y, 0x10U;
    @%first st.shared.v2.b32 [words + 2 * 4], pair; bar.sync 0; ld.shared.u32 %r0, [words+12];
    mov.f32 x, -1.5e+2; mul.f32 x, x, 0fC0000000; cvt.rni.u32.f32 %r1, x;
    mad.lo.u32 %result, %r0, WARP_SZ, %r1; add.u32 %result, %result, pair.x;"""
    assert (run_sound(body) == 16 * 32 + 300 + 14).all()


def test_indices_count_x_fastest_in_three_dimensions():
    names = [f"%{r}.{a}" for r in ("ctaid", "tid", "clusterid", "cluster_ctaid") for a in "zyx"]
    names += ["%cluster_ctarank", "%laneid", "%nclusterid.y", "%dynamic_smem_size"]
    place = "".join(
        f"mov.u32 a, %{index}.{axis}; mov.u32 b, %n{index}.{axis}; mad.lo.u32 n, n, b, a;"
        for index in ("ctaid", "tid")
        for axis in "zyx"
    )
    stores = "".join(f"mov.u32 a, {name}; st.u32 [p+{4 * i}], a;" for i, name in enumerate(names))
    ptx = f"""{HEADER.format(arch="sm_90")} .entry k(.param .u64 out) {{
    .reg .b32 a, b, n; .reg .b64 p;
    mov.u32 n, 0; {place} ld.param.u64 p, [out]; mad.wide.u32 p, n, 64, p; {stores} }}"""
    out = np.zeros((2, 6, 4, 3, 4, 5, 16), np.uint32)
    sim.run_ptx(ptx, out, grid=(4, 6, 2), block=(5, 4, 3), cluster=(2, 3), smem=48)
    bz, by, bx, tz, ty, tx = index = np.indices(out.shape[:6])
    expected = [*index, bz, by // 3, bx // 2, 0, by % 3, bx % 2, by % 3 * 2 + bx % 2]
    expected += [(20 * tz + 5 * ty + tx) % 32, 2, 48]
    for column, name in enumerate(names):
        np.testing.assert_array_equal(out[..., column], expected[column], name)


def test_the_clock_advances_by_a_sleep():
    body = "mov.u32 %r0, %globaltimer_lo; nanosleep.u32 5000; mov.u32 %r1, %globaltimer_lo;"
    elapsed = run(body + "sub.u32 %result, %r1, %r0;")
    assert ((elapsed >= 5000) & (elapsed <= 10000)).all()


def printing(text, *stores):
    data = ", ".join(map(str, text.encode() + b"\0"))
    before = f""".extern .func (.param .b32 n) vprintf(.param .b64 f, .param .b64 a);
    .global .b8 text[] = {{{data}}}; .global .b8 word[] = {{104, 105, 0}};"""
    body = f""".local .align 8 .b8 args[64]; cvta.global.u64 %d2, word; {"".join(stores)}
    cvta.global.u64 %d0, text; cvta.local.u64 %d1, args;
    {{ .param .b64 f; .param .b64 a; .param .b32 n; st.param.b64 [f], %d0; st.param.b64 [a], %d1;
    call (n), vprintf, (f, a); ld.param.b32 %result, [n]; }}"""
    return body, before


def test_printf_formats_as_c_does(capsys):
    body, before = printing(
        "%-4d|%llx|%*.2f|%s|%c%%\n",
        "st.local.s32 [args], -7; st.local.b64 [args+8], 0xABCDEF01234; st.local.b32 [args+16], 7;",
        "st.local.f64 [args+24], 3.14159; st.local.b64 [args+32], %d2; st.local.b32 [args+40], 90;",
    )
    arrays = np.zeros(1, np.uint32), None
    report = sim.run_ptx(source(body, before=before), *arrays, grid=1, block=1)
    assert report.output == capsys.readouterr().out == "-7  |abcdef01234|   3.14|hi|Z%\n"


@pytest.mark.parametrize("text", ["%n", "%99999999999d", "%"])
def test_printf_refuses_a_format_that_is_not_safe(text):
    body, before = printing(text)
    assert text in fault("unsupported", body, before=before).message


def test_a_trap_names_its_thread_and_quotes_what_was_printed():
    body, before = printing("giving up")
    finding = fault("trap", only("eq %thread, 37", body + "trap;"), before=before, block=64)
    assert "thread (37, 0, 0)" in finding.message
    assert finding.message.endswith("giving up")


def test_inlined_code_is_blamed_on_its_outermost_call():
    body = """.loc 1 12 3
    .loc 2 50 1, function_name $L__a, inlined_at 1 12 3
    .loc 2 70 1, function_name $L__b + 4, inlined_at 2 50 1
    trap;"""
    files = '.file 1 "caf\\303\\251.py"\n.file 2 "helper.h"'
    assert str(fault("trap", body, before=files).location) == "café.py:12"


@pytest.mark.parametrize("rounds", [1, 2])
def test_a_register_whose_write_was_skipped_holds_poison(rounds):
    """Its row may not be one that a register which is now dead has used."""
    dead = "add.u32 %r1, %lane, 1; add.u32 %r2, %r1, %r1; st.global.b32 [%slot], %r2;"
    body = only("lt %lane, 8", "mov.u32 %r3, 5;") + "mov.u32 %result, %r3;"
    assert run(dead + repeat(rounds, body)).tolist() == [[5] * 8 + [2**32 - 1] * 24]
