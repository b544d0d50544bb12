"""``tirx-sync run PROGRAM.cu``."""

import re
import subprocess
from pathlib import Path

import pytest

from support.command import tirx_sync_run
from tirx_sync.arch import Arch
from tirx_sync.sim.emulation.cuda import program
from tirx_sync.toolchain import nvidia

HERE = Path(__file__).parent
SOUND_OUTPUT = "7 -x\nfrom the GPU\nfrom a destructor\n"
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
@pytest.mark.requires_gpu("sm_90")
@pytest.mark.timeout(120)
def test_the_sound_program_does_the_same_on_a_gpu(tmp_path):
    command = [NVCC, "-arch=native", "-DFLAG=7", "-l:libcuda.so.1", HERE / "sound.cu"]
    subprocess.run([*command, "-o", tmp_path / "sound"], check=True)
    result = subprocess.run([tmp_path / "sound", "-x"], capture_output=True, text=True, timeout=30)
    assert (result.returncode, result.stdout) == (0, SOUND_OUTPUT)


@needs_nvcc
def test_each_fault_is_an_error_at_its_line_though_the_program_ignores_it():
    result = tirx_sync_run("faulty.cu", cwd=HERE)
    lines = (HERE / "faulty.cu").read_text().splitlines()
    marks = (re.search(r";\s+// (\w+-[\w-]+|unsupported|deadlock)", line) for line in lines)
    expected = {(number, mark[1]) for number, mark in enumerate(marks, 1) if mark}
    found = set()
    for finding in re.split(r"\n(?=\S)", result.stderr):
        if rule := re.search(r"error: .*?\[([\w-]+)\]", finding, re.S):
            named = {(int(line), rule[1]) for line in re.findall(r"faulty\.cu:(\d+)", finding)}
            assert named & expected, finding
            found |= named & expected
    assert (result.returncode, found) == (1, expected), result.stderr
    assert "cudaIpcGetMemHandle is not emulated" in result.stderr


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
    with pytest.raises(program.Refusal, match=message):
        program.build("program.cu", [flag], Arch.parse("sm_90a"))


def test_without_nvcc_the_message_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(nvidia.shutil, "which", lambda *_args, **_keywords: None)
    with pytest.raises(RuntimeError, match=r"pip install 'cuda-toolkit\[nvcc"):
        program.build("program.cu", [], Arch.parse("sm_90a"))
