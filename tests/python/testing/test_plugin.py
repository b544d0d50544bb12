import subprocess
import sys

import pytest

from tirx_sync.arch import Arch
from tirx_sync.toolchain import gpu

H100 = gpu.Gpu("H100", Arch.parse("sm_90a"))
B200 = gpu.Gpu("B200", Arch.parse("sm_100a"), multicast=True)
B300 = gpu.Gpu("B300", Arch.parse("sm_103a"))


@pytest.fixture
def run(pytester, monkeypatch):
    """Run one marked and one plain test on a machine with the given GPUs."""

    def run(marker, gpus, *options):
        monkeypatch.setattr(gpu, "visible", lambda: gpus)
        pytester.makepyfile(
            f"import pytest\n@pytest.mark.requires_gpu({marker})\n"
            "def test_marked(): pass\ndef test_plain(): pass"
        )
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        return pytester.runpytest("-ptirx_sync.testing.plugin", "-rs", "--strict-markers", *options)

    return run


@pytest.mark.parametrize(
    "marker, gpus",
    [
        ("", [H100]),
        ("'sm_90'", [B200]),
        ("'sm_100f'", [B300]),
        ("'sm_100a', 'sm_90a'", [H100]),
        ("count=2, multicast=True", [B200, B200]),
    ],
)
def test_a_marked_test_runs_on_a_suitable_gpu(run, marker, gpus):
    run(marker, gpus).assert_outcomes(passed=2)


@pytest.mark.parametrize(
    "marker, gpus, reason",
    [
        ("", [], "needs a GPU; found no GPU"),
        ("'sm_100'", [H100], "needs a GPU for sm_100 or later; found H100 (sm_90a)"),
        ("'sm_90a'", [B200], "needs a GPU for sm_90a; found B200 (sm_100a)"),
        ("'sm_100a'", [B300], "needs a GPU for sm_100a; found B300 (sm_103a)"),
        ("count=2", [H100], "needs 2 GPUs; found H100 (sm_90a)"),
        ("multicast=True", [H100], "needs a GPU with multicast; found H100 (sm_90a)"),
    ],
)
def test_a_skip_says_what_is_needed_and_what_is_there(run, marker, gpus, reason):
    result = run(marker, gpus)
    result.assert_outcomes(passed=1, skipped=1)
    assert f".py:2: {reason}" in result.stdout.str()


@pytest.mark.parametrize("marker", ["'hopper'", "arch='sm_90'"])
def test_a_misspelt_marker_is_an_error_even_with_no_gpu(run, marker):
    run(marker, []).assert_outcomes(passed=1, errors=1)


def test_the_gpu_option_selects_the_marked_tests(run):
    run("", [H100], "--tirx-gpu").assert_outcomes(passed=1, deselected=1)


def test_the_gpu_option_keeps_the_snapshots_of_the_other_tests(pytester, monkeypatch):
    pytest.importorskip("syrupy")
    monkeypatch.setattr(gpu, "visible", lambda: [H100])
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(
        "import pytest\n@pytest.mark.requires_gpu\n"
        "def test_marked(snapshot): assert 1 == snapshot\n"
        "def test_plain(snapshot): assert 2 == snapshot"
    )
    options = "-psyrupy", "-ptirx_sync.testing.plugin", "--snapshot-update"
    pytester.runpytest(*options).assert_outcomes(passed=2)
    pytester.runpytest(*options, "--tirx-gpu").assert_outcomes(passed=1, deselected=1)
    assert "test_plain" in next(pytester.path.glob("__snapshots__/*.ambr")).read_text()


def test_the_gpu_option_fails_with_no_gpu(run):
    result = run("", [], "--tirx-gpu")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "needs a GPU" in result.stderr.str()


def test_the_plugin_imports_nothing_heavy():
    script = "import sys, tirx_sync.testing.plugin; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "tirx_sync.testing.plugin" in modules
    assert not {"cuda", "numpy", "torch", "tvm", "tvm_ffi"} & set(modules)
