"""The examples and the manual's code blocks run, and the manual's links lead somewhere."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import tirx_sync
from support.command import tirx_sync_run
from tirx_sync import sim
from tirx_sync.testing.device import Device

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- on a GPU -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r"^<!-- output -->\n```text\n(.*?)^```", re.MULTILINE | re.DOTALL)

# What each example prints once its own comparisons have passed.
EXAMPLES = {
    "all_reduce.py": "hold the same sum",
    "deadlock.py": "lacks 124 of 128 arrivals",
    "demo.py": "The MMA is within",
    "gemm_reduce_scatter.py": "holds its rows of the sum",
    "hopper_gemm.py": "match NumPy",
    "launch_control.py": "doubled each of 24 rows once",
    "mlp_stack.py": "layers in one launch are within",
    "mma.py": "The MMA is within",
    "pipeline.py": "add up as in NumPy",
    "split_k.py": "bit for bit",
    "test_codegen.py": "",
    "test_hopper_gemm.py": "",
    "tmem_round_trip.py": "returns every bit",
}

anywhere = pytest.mark.parametrize(
    "on_gpu", [False, pytest.param(True, marks=pytest.mark.requires_gpu("sm_90"))]
)


def run(path):
    """Run a file as a program, and then the plain tests that it defines."""
    for name, value in runpy.run_path(str(path), run_name="__main__").items():
        plain = inspect.isfunction(value) and not hasattr(value, "pytestmark")
        if name.startswith("test_") and plain and not inspect.signature(value).parameters:
            value()


def shows(quoted, printed):
    """Whether output is quoted truly, but for its wrapping and what `...` stands for."""
    parts = " ".join(quoted.split()).split("...")
    return re.search(".*".join(map(re.escape, parts)), " ".join(printed.split()))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@anywhere
@pytest.mark.filterwarnings("error::tirx_sync.SyncWarning")
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(path, on_gpu, capsys, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    if not on_gpu:
        monkeypatch.setattr("tirx_sync.toolchain.gpu.visible", tuple)
    run(path)
    assert EXAMPLES[path.name] in capsys.readouterr().out


@pytest.mark.parametrize("name", ["mma", "pipeline", "split_k", "tmem_round_trip"])
def test_an_examples_kernel_is_clean_under_check_and_200_schedules(name, monkeypatch):
    findings, run_once = [], Device.run

    def explore_then_run(device, func, *args):
        findings.append(tirx_sync.check(func, device.arch))
        report = sim.explore(func, *args, arch=device.arch, schedules=200, progress=False)
        findings.append(report.findings)
        run_once(device, func, *args)

    monkeypatch.setattr("tirx_sync.toolchain.gpu.visible", tuple)
    monkeypatch.setattr(Device, "run", explore_then_run)
    run(ROOT / "examples" / f"{name}.py")
    assert findings
    assert not any(findings), findings


@anywhere
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_a_pages_code_blocks_run_in_order(page, on_gpu, tmp_path, monkeypatch, capsys):
    blocks = [code for marked, code in BLOCK.findall(page.read_text()) if on_gpu or not marked]
    script = tmp_path / f"{page.stem}.py"  # TVMScript reads a kernel's source from its file.
    script.write_text("\n\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    run(script)
    printed = capsys.readouterr().out
    for quoted in OUTPUT.findall(page.read_text()):
        assert shows(quoted, printed), f"{page.name} quotes\n{quoted}\nbut prints\n{printed}"


def test_the_code_blocks_for_a_gpu_run_on_a_simulated_one():
    pages = [
        page.name for page in PAGES if any(mark for mark, _ in BLOCK.findall(page.read_text()))
    ]
    tests = [f"{__file__}::test_a_pages_code_blocks_run_in_order[{page}-True]" for page in pages]
    result = tirx_sync_run("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"\n{len(pages)} passed" in result.stdout and "skipped" not in result.stdout


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_their_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme, *manual = PAGES
    table = readme.read_text().partition("## Manual")[2]
    assert [page.name for page in manual if f"(docs/{page.name})" not in table] == []
