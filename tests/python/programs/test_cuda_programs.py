"""``tirx-sync run PROGRAM.cu``."""

import itertools
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import tirx_sync_run
from tirx_sync.arch import Arch
from tirx_sync.sim.emulation.cuda import api, nvcc, signatures  # noqa: F401
from tirx_sync.toolchain import nvidia

HERE = Path(__file__).parent
SOUND_OUTPUT = "7 -x\nfrom the GPU\nfrom a destructor\n"
PER_THREAD = "--default-stream=per-thread"
EMPTY = "__global__ void k() {}\nint main() { k<<<1, 1>>>(); return STATUS; }\n"

try:
    NVCC = nvidia.find_nvcc()
except RuntimeError:
    NVCC = None
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="needs nvcc")


@needs_nvcc
def test_a_sound_program_gets_its_flags_and_arguments_and_no_finding():
    result = tirx_sync_run(
        "--arch=sm_90", "--nvcc-flags=-DFLAG=7 -lcuda", "sound.cu", "-x", cwd=HERE
    )
    assert (result.returncode, result.stdout) == (0, SOUND_OUTPUT), result.stderr
    assert result.stderr.endswith("16 launches on a simulated sm_90a, no findings\n")


@needs_nvcc
def test_threads_host_functions_and_flags_that_synchronize_get_no_finding():
    result = tirx_sync_run(f"--nvcc-flags={PER_THREAD}", "sound_host.cu", cwd=HERE)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert result.stderr.endswith("19 launches on a simulated sm_100a, no findings\n")


@needs_nvcc
@pytest.mark.requires_gpu("sm_90")
@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("source", "flag", "output"),
    [("sound.cu", "-DFLAG=7", SOUND_OUTPUT), ("sound_host.cu", PER_THREAD, "")],
)
def test_a_sound_program_does_the_same_on_a_gpu(source, flag, output, tmp_path):
    command = [NVCC, "-arch=native", flag, "-l:libcuda.so.1", HERE / source]
    subprocess.run([*command, "-o", tmp_path / "sound"], check=True)
    result = subprocess.run([tmp_path / "sound", "-x"], capture_output=True, text=True, timeout=30)
    assert (result.returncode, result.stdout) == (0, output)


@needs_nvcc
@pytest.mark.parametrize(
    ("source", "flags", "status", "text"),
    [
        ("faulty.cu", "", 1, "cudaIpcGetMemHandle is not emulated"),
        ("faulty_host.cu", "-O2", 128 + signal.SIGABRT, "Assertion `*pinned == 1' failed"),
    ],
)
def test_each_fault_is_an_error_at_its_line_though_it_is_ignored(source, flags, status, text):
    result = tirx_sync_run(f"--nvcc-flags={flags}", source, cwd=HERE)
    lines = (HERE / source).read_text().splitlines()
    marks = (re.search(r";\s+// (\w+-[\w-]+|unsupported|deadlock)", line) for line in lines)
    expected = {(number, mark[1]) for number, mark in enumerate(marks, 1) if mark}
    found = set()
    for finding in re.split(r"\n(?=\S)", result.stderr):
        if rule := re.search(r"error: .*?\[([\w-]+)\]", finding, re.S):
            named = {(int(line), rule[1]) for line in re.findall(rf"{source}:(\d+)", finding)}
            assert named & expected, finding
            found |= named & expected
    assert (result.returncode, found) == (status, expected), result.stderr
    assert text in result.stderr


@needs_nvcc
@pytest.mark.parametrize("level", ["-O0", "-O3"])
def test_polling_stuck_kernels_is_a_deadlock_only_if_the_loop_cannot_end(level):
    result = tirx_sync_run(f"--nvcc-flags={level}", "polling.cu", cwd=HERE)
    assert (result.returncode, result.stdout) == (1, "1111"), result.stderr
    assert re.search(r"polling.cu:14: error: .*\[deadlock\]", result.stderr, re.S), result.stderr
    assert "would poll for ever at" in result.stderr and result.stderr.endswith(", 1 error\n")


@needs_nvcc
@pytest.mark.parametrize("flags", ["-O0", "-DSIGNAL"])
def test_a_kernels_time_out_a_signal_or_a_count_in_a_struct_ends_the_polling(flags):
    result = tirx_sync_run(f"--nvcc-flags={flags}", "polling_ends.cu", cwd=HERE)
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr


@needs_nvcc
def test_polling_for_a_value_that_no_kernel_has_stored_is_a_deadlock():
    result = tirx_sync_run("--nvcc-flags=-O3", "polling.cu", "wrong value", cwd=HERE)
    assert result.returncode == 1, result.stderr
    assert re.search(r"polling.cu:36: error: .*every kernel has ended \[deadlock\]", result.stderr)


@needs_nvcc
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("-DSTATUS=5 -arch=sm_80", 5, "1 launch on a simulated sm_90a, no findings"),
        ("-DSTATUS=0 -gencode arch=compute_90a,code=sm_90a", 1, "for sm_90a and no PTX"),
        ("-DSTATUS=0 -arch=sm_100a", 1, "sm_100, sm_100a cannot run on the simulated sm_90a"),
        ("-DSTATUS=undeclared", 2, 'identifier "undeclared" is undefined'),
    ],
)
def test_the_status_after_a_build_for_other_targets(flags, status, message, tmp_path):
    (tmp_path / "a b.cu").write_bytes(EMPTY.replace("\n", "\r\n").encode("utf-8-sig"))
    result = tirx_sync_run("--arch=sm_90", f"--nvcc-flags={flags}", "a b.cu", cwd=tmp_path)
    assert result.returncode == status and message in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("flag", "message"), [("-lcublasLt", "cuBLAS is not emulated"), ("-rdc=true", "has no PTX")]
)
def test_what_has_no_ptx_is_refused_by_name(flag, message):
    with pytest.raises(nvcc.Refusal, match=message):
        nvcc.build("program.cu", [flag], Arch.parse("sm_90a"))


@needs_nvcc
def test_a_build_is_cached_until_a_header_changes(tmp_path, monkeypatch):
    (source := tmp_path / "a b.cu").write_text('#include "c d.h"\n')
    (header := tmp_path / "c d.h").write_text("int one;\n")
    monkeypatch.setenv("TIRX_SYNC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(nvcc.elf, "imports", lambda _image: [])
    monkeypatch.setattr(nvcc, "_compile", lambda _command: b"\0%d" % next(builds))
    (second := tmp_path / "e.cpp").touch()
    flags = ["-o", str(tmp_path / "out"), str(second)]
    builds, images = itertools.count(), []
    for text in (None, None, "int other;\n"):
        if text:
            header.write_text(text)
        images.append(nvcc.build(str(source), flags, Arch.parse("sm_90a")))
    assert images == [b"0", b"0", b"1"] and not (tmp_path / "out").exists()


@needs_nvcc
def test_a_file_in_utf_16_is_refused_for_that(tmp_path):
    (source := tmp_path / "wide.cu").write_text("int main() {}\n", "utf-16")
    with pytest.raises(nvcc.Refusal, match="is in UTF-16"):
        nvcc.build(str(source), ["-L."], Arch.parse("sm_90a"))


def test_a_binary_is_refused_by_name(tmp_path):
    result = tirx_sync_run(sys.executable, cwd=tmp_path)
    assert result.returncode == 2 and "is a binary" in result.stderr


def test_each_signature_has_the_parameters_of_cudas_header():
    folder = nvidia.find_headers()[0]
    text = "".join((folder / name).read_text() for name in ("cuda_runtime_api.h", "cuda.h"))
    text = re.sub(r"/\*.*?\*/|__dv\(.*?\)", "", text, flags=re.S)
    declared = dict(re.findall(r"CUDA(?:RT)?API (\w+)\(([^()]*)\);", text)[::-1])

    def sizes_in_c(parameters):
        kinds = (each.split() for each in parameters.split(",") if each.strip() != "void")
        return [_size_in_c(" ".join(kind)) for kind in kinds]

    def sizes(function):
        narrow = {"int": [4], "int[3]": [4, 4, 4], "dim3": [12]}
        return [n for p in function.parameters for n in ([8] if p.out else narrow.get(p.type, [8]))]

    checked = declared.keys() & signatures.FUNCTIONS.keys()
    assert len(checked) > 200
    assert [n for n in checked if sizes(signatures.FUNCTIONS[n]) != sizes_in_c(declared[n])] == []


def _size_in_c(parameter):
    handles = "CU(stream|event|context|module|library|kernel|function|graph|graphExec|deviceptr)"
    if re.search(rf"\*|(long|(?<!Error)(?<!32)_t|MemLocation|Fn|Callback|{handles}) ", parameter):
        return 8
    return 12 if "dim3" in parameter else 4


def test_without_nvcc_the_message_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(nvidia.shutil, "which", lambda *_args, **_keywords: None)
    with pytest.raises(RuntimeError, match=r"pip install 'cuda-toolkit\[nvcc"):
        nvcc.build("program.cu", [], Arch.parse("sm_90a"))
