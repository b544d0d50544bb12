import subprocess
import sys

import pytest
import tvm

import tirx_sync
from support import stock_kernels
from tirx_sync import cli
from tirx_sync.toolchain import nvidia

KERNELS = stock_kernels.__file__


@pytest.fixture(autouse=True)
def restore_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("stage", ["cuda", "ptx", "sass"])
def test_emit_prints_the_stage_and_nothing_else(stage, capsys):
    assert cli.main(["emit", f"{KERNELS}:reverse", "--arch", "sm_90a", "--stage", stage]) == 0
    expected = getattr(tirx_sync.emit(stock_kernels.reverse, "sm_90a"), stage)
    assert capsys.readouterr().out == expected


def test_emit_needs_no_name_for_the_only_kernel(capsys):
    assert cli.main(["emit", KERNELS, "--arch=sm_90a", "--stage=resources"]) == 0
    assert "512 bytes of static shared memory" in capsys.readouterr().out


def test_emit_writes_a_cubin_to_a_file(tmp_path):
    output = tmp_path / "reverse.cubin"
    assert cli.main(["emit", KERNELS, "--arch=sm_90a", "--stage=cubin", f"-o{output}"]) == 0
    assert "BAR.SYNC" in nvidia.disassemble(output.read_bytes())


def test_a_file_imports_its_neighbours_and_is_not_run_as_main(tmp_path, capsys):
    (tmp_path / "neighbour_of_a_kernel.py").write_text("STATEMENT = '*p = 41 + 1;'")
    (tmp_path / "factory.py").write_text(
        "from neighbour_of_a_kernel import STATEMENT\n"
        "from support.stock_kernels import calling\n"
        "assert __name__ != '__main__'\n"
        "print('chatter')\n"
        "def make(): return calling(STATEMENT)\n"
    )
    assert cli.main(["emit", f"{tmp_path}/factory.py:make", "--stage=cuda"]) == 0
    output = capsys.readouterr()
    assert "41 + 1" in output.out
    assert "chatter" in output.err and "chatter" not in output.out


def test_a_faulty_kernel_exits_with_1_and_no_traceback(tmp_path, capsys):
    file = tmp_path / "faulty.py"
    file.write_text(
        "from support import stock_kernels\nkernel = stock_kernels.calling('unknown();')"
    )
    assert cli.main(["emit", str(file), "--arch=sm_90a"]) == 1
    assert '"unknown" is undefined' in capsys.readouterr().err


def test_a_kernel_that_does_not_parse_is_shown_with_its_line(tmp_path, capsys):
    file = tmp_path / "unparsed.py"
    file.write_text("from tvm.script import tirx as T\n@T.prim_func\ndef f():\n    T.evaluate(x)")
    assert cli.main(["emit", str(file)]) == 1
    assert f"{file}:4: error: Undefined variable: x" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "required: command"),
        (["emit", "absent.py:kernel"], "no such file: absent.py"),
        (["emit", f"{KERNELS}:revers"], "has no 'revers'; it has reverse"),
        (["emit", f"{KERNELS}:calling"], "missing a required argument: 'statement'"),
        (["emit", f"{KERNELS}:T"], "got module"),
        (["emit", KERNELS, "--arch=hopper"], "a name like 'sm_90a'"),
        (["emit", KERNELS, "--stage=cuda", f"-o{KERNELS}/x"], "cannot write"),
    ],
)
def test_a_faulty_command_exits_with_2_and_says_why(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "source, message",
    [
        ("", "no prim_func"),
        ("from support.stock_kernels import reverse as a, reverse as b", "has a, b"),
    ],
)
def test_emit_needs_exactly_one_kernel(tmp_path, source, message, capsys):
    (tmp_path / "kernels.py").write_text(source)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["emit", str(tmp_path / "kernels.py")])
    assert message in capsys.readouterr().err


def test_doctor_reports_versions_the_toolchain_and_gpus(capsys):
    assert cli.main(["doctor"]) == 0
    report = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert report["TVM"].startswith(tvm.__version__)
    assert report["NVRTC"].startswith("13.")
    assert report["GPUs"].startswith("none") != tvm.cuda(0).exist


def test_doctor_goes_on_past_a_broken_part_and_exits_with_1(monkeypatch, capsys):
    monkeypatch.setattr(nvidia, "wheel_roots", list)
    monkeypatch.setattr(nvidia, "_system_roots", list)
    assert cli.main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "FAILED: the CUDA 13 headers were not found" in output and "GPUs" in output


def test_help_imports_nothing_heavy():
    program = "import sys, tirx_sync.cli; print({'tvm', 'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    "source, message",
    [("import sys; sys.exit(0)", "sys.exit(0)"), ("\n1 / 0", "k.py:2: ZeroDivisionError")],
)
def test_emit_says_why_a_file_cannot_be_imported(source, message, tmp_path, capsys):
    (tmp_path / "k.py").write_text(source)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["emit", str(tmp_path / "k.py")])
    assert message in capsys.readouterr().err


def test_emit_reports_what_tvm_refuses(tmp_path, capsys):
    source = "from tvm.script import tirx as T\n@T.prim_func\ndef f():\n    T.evaluate(0)"
    (tmp_path / "host.py").write_text(source)
    assert cli.main(["emit", str(tmp_path / "host.py")]) == 1
    assert "T.device_entry()" in capsys.readouterr().err


@pytest.mark.parametrize("output", ["k.py", "link.ptx", "hard.ptx", "other.py"])
def test_emit_overwrites_no_source(output, tmp_path, capsys):
    source = "from support.stock_kernels import reverse"
    for name in ("k.py", "other.py"):
        (tmp_path / name).write_text(source)
    (tmp_path / "link.ptx").symlink_to(tmp_path / "k.py")
    (tmp_path / "hard.ptx").hardlink_to(tmp_path / "k.py")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["emit", f"{tmp_path}/k.py:reverse", "-o", str(tmp_path / output)])
    assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / output).read_text() == source


def test_emit_takes_the_projects_target(tmp_path, capsys):
    (tmp_path / "k.py").write_text("from support.stock_kernels import reverse")
    (tmp_path / "pyproject.toml").write_text("[tool.tirx-sync]\narch = ['sm_90a', 'sm_100a']")
    assert cli.main(["emit", str(tmp_path / "k.py")]) == 0
    assert ".target sm_90a" in capsys.readouterr().out
    assert cli.main(["emit", str(tmp_path / "k.py"), "--stage=skeleton"]) == 0
    assert capsys.readouterr().out.startswith("reverse_kernel:\n  bar.sync 0")
