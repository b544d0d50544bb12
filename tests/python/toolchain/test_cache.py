import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tirx_sync.toolchain import cache, nvidia, nvrtc_call, prelude

STORE = 'extern "C" __global__ void k(int* p) { *p = VALUE; }\n'
SEVEN = STORE.replace("VALUE", "7007")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIRX_SYNC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TIRX_SYNC_CACHE_MB", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def calls(monkeypatch):
    made, run = [], nvrtc_call.run
    monkeypatch.setattr(nvrtc_call, "run", lambda *args: made.append(args) or run(*args))
    return made


def python(program, **env):
    command = [sys.executable, "-c", "from tirx_sync.toolchain import nvidia\n" + program]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=99)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_second_process_does_not_load_nvrtc():
    program = f"""
print(nvidia.compile_ptx({SEVEN!r}, "sm_90"), nvidia.compile_cubin({SEVEN!r}, "sm_90"))
print("libnvrtc" in open("/proc/self/maps").read())"""
    first, second = python(program), python(program)
    assert "7007" in first and "registers" in first
    assert first.removesuffix("True\n") == second.removesuffix("False\n")


def test_source_target_and_options_are_in_the_key(monkeypatch):
    assert "7007" in nvidia.compile_ptx(SEVEN, "sm_90")
    assert "8008" in nvidia.compile_ptx(SEVEN.replace("7007", "8008"), "sm_90")
    assert ".target sm_100a" in nvidia.compile_ptx(SEVEN, "sm_100a")
    assert ".loc" in nvidia.compile_ptx(SEVEN, "sm_90", line_info=True)
    for value in ("1001", "2002"):
        monkeypatch.setenv("TVM_CUDA_NVRTC_EXTRA_OPTS", f"-DVALUE={value}")
        assert value in nvidia.compile_ptx(STORE, "sm_90")


def test_the_toolkits_headers_are_in_the_key(tmp_path, monkeypatch):
    (extra := tmp_path / "include").mkdir()
    headers = [*nvidia.find_headers(), extra]
    monkeypatch.setattr(nvidia, "find_headers", lambda: headers)
    for value in ("1001", "20002"):
        (extra / "value.h").write_text(f"#define VALUE {value}")
        nvidia._fingerprint.cache_clear()  # As in a new process.
        assert value in nvidia.compile_ptx("#include <value.h>\n" + STORE, "sm_90")


@pytest.mark.parametrize(
    "include, options",
    [
        ('#include "{folder}/value.h"', ""),
        ('#include "value.h"', ""),
        ('#define FILE "value.h"\n#include FILE', ""),
        ("#include <value.h>", "-I{folder}"),
        ("", "--pre-include={folder}/value.h"),
    ],
)
def test_an_edit_to_the_users_header_takes_effect(include, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TVM_CUDA_NVRTC_EXTRA_OPTS", options.format(folder=tmp_path))
    for value in ("1001", "2002"):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        assert value in nvidia.compile_ptx(f"{include.format(folder=tmp_path)}\n{STORE}", "sm_90")


def test_a_kernel_that_moves_is_not_compiled_again_and_has_its_new_line(calls):
    for line in (12, 34):
        ptx = nvidia.compile_ptx(f'//@ "k.py":{line} ();\n{SEVEN}', "sm_90", line_info=True)
        assert f".loc\t1 {line} 0" in ptx
    assert len(calls) == 1


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-9], lambda data: data[:50] + b"!" + data[51:]]
)
def test_a_damaged_entry_is_made_again_once(damage, folder, calls):
    expected = nvidia.compile_ptx(SEVEN, "sm_90")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [nvidia.compile_ptx(SEVEN, "sm_90") for _ in range(2)] == [expected] * 2
    assert len(calls) == 2


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file stands in its place")
    assert "7007" in nvidia.compile_ptx(SEVEN, "sm_90")


def test_a_size_of_zero_turns_it_off(folder, calls, monkeypatch):
    monkeypatch.setenv("TIRX_SYNC_CACHE_MB", "0")
    assert nvidia.compile_ptx(SEVEN, "sm_90") == nvidia.compile_ptx(SEVEN, "sm_90")
    assert len(calls) == 2 and not folder.exists()


@pytest.mark.parametrize("size", ["1G", "-1", "nan"])
def test_a_size_must_be_a_number(size, monkeypatch):
    monkeypatch.setenv("TIRX_SYNC_CACHE_MB", size)
    with pytest.raises(ValueError, match=f"TIRX_SYNC_CACHE_MB .* got '{size}'"):
        nvidia.compile_ptx(SEVEN, "sm_90")


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("TIRX_SYNC_CACHE_MB", "0.25")
    folder.mkdir()
    for name in ("notes.txt", "tirx-sync-killed.tmp"):
        (folder / name).touch()

    def use(key):
        for file in folder.iterdir():  # A day passes.
            os.utime(file, (0, file.stat().st_mtime - 86400))
        return cache.get_or_make((key,), lambda: os.urandom(100_000))

    a, b, _, _ = use("a"), use("b"), use("a"), use("c")
    assert sorted(file.suffix for file in folder.iterdir()) == [".entry", ".entry", ".txt"]
    assert use("a") == a and use("b") != b


def test_readers_writers_and_eviction_need_no_lock(monkeypatch):
    monkeypatch.setenv("TIRX_SYNC_CACHE_MB", "0.1")
    values = [os.urandom(30_000) for _ in range(5)]
    with ThreadPoolExecutor(8) as pool:
        got = pool.map(lambda i: cache.get_or_make((str(i),), lambda: values[i]), [*range(5)] * 40)
        assert list(got) == values * 40


def test_leaving_out_the_cpp_library_changes_no_instruction(monkeypatch, calls):
    source = "#include <cuda_fp16.h>\n__global__ void k(half* p) { *p = hexp(p[1]) + p[2]; }"
    lean = nvidia.compile_ptx(source, "sm_90")
    monkeypatch.setattr(prelude, "lean", lambda _: None)
    assert nvidia.compile_ptx(source, "sm_90").split() == lean.split()
    assert ["<cuda/std/limits>" in call[1] for call in calls] == [False, True]


_FORKS = """
import os, signal, sys, threading, time
from tirx_sync.toolchain import nvrtc_call
run, used, started = nvrtc_call.run, [], threading.Event()
def spy(nvrtc, source, options, form):
    if "--create-pch" in options[-1]:
        started.set()
    result = run(nvrtc, source, options, form)
    used.append("--use-pch" in options[-1] and "precompiled" not in result.log)
    return result
nvrtc_call.run = spy
def compile(n):
    nvidia.compile_ptx(f"__global__ void k(float* p) {{ p[{n}] = INFINITY; }}", "sm_90")
    return used[-1]
def in_a_fork(job):
    if not (child := os.fork()):
        signal.alarm(60)
        job()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
thread = threading.Thread(target=compile, args=(0,))
thread.start(), started.wait(), time.sleep(0.1)
assert in_a_fork(lambda: [nvidia.compile_ptx("", "sm_90"), os._exit(0)]) == 0
thread.join()
assert in_a_fork(lambda: sys.exit(0 if compile(1) else 1)) == 0
assert compile(2)
os._exit(0)  # As a pool's worker ends: with no clean-up.
"""


def test_forks_share_precompiled_headers_and_none_are_left_behind(folder, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    python(_FORKS, TMPDIR=str(scratch))
    assert not list(scratch.iterdir())
    assert {file.suffix for file in folder.iterdir()} == {".entry"}
