"""`tirx_sync.ptx`, as the tools that run no code see it."""

import inspect
import sys
from pathlib import Path

import pytest
from tvm.script import tirx as T

import tirx_sync
from tirx_sync import ptx
from tirx_sync.compiler import stub
from tirx_sync.compiler.registry import INTRINSICS
from tirx_sync.testing import assert_ptx

PACKAGES = str(Path(tirx_sync.__file__).parents[1])


def test_the_stub_has_the_declarations():
    assert stub.PATH.read_text("utf-8") == stub.text(), "python -m tirx_sync.compiler.stub"


def test_a_kernel_calls_it_as_it_calls_tvms():
    @T.prim_func
    def kernel(flag: T.Buffer((1,), "uint32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        ptx.semaphore.release(flag, 1, scope="sys")

    assert_ptx(kernel, "sm_90", count={"st.release.sys": 1})


def test_jedi_reads_signatures_and_docstrings_at_every_depth(monkeypatch):
    jedi = pytest.importorskip("jedi")
    # jedi cannot follow an editable install's import hook. It reads the folder, as of a wheel.
    monkeypatch.setattr(sys, "meta_path", [f for f in sys.meta_path if "_editable" not in repr(f)])
    project = jedi.Project(PACKAGES, sys_path=[PACKAGES])
    paths = ("red", "fence", "mbarrier.arrive.expect_tx", "cp_async.bulk.tensor.g2s_cluster")
    public = [each for each in INTRINSICS.values() if each.path in paths]
    source = "from tirx_sync import ptx\n" + "".join(f"ptx.{each.path}()\n" for each in public)
    script = jedi.Script(source, project=project, environment=jedi.InterpreterEnvironment())
    for line, each in enumerate(public, 2):
        (signature,) = script.get_signatures(line, len(f"ptx.{each.path}("))
        assert [p.name for p in signature.params] == [*inspect.signature(each.rule).parameters]
        assert each.rule.__doc__.splitlines()[0] in signature.docstring()


def test_mypy_refuses_a_wrong_name_keyword_or_choice(tmp_path):
    api = pytest.importorskip("mypy.api")
    (tmp_path / "ptx.pyi").write_text(stub.PATH.read_text("utf-8"), "utf-8")
    (tmp_path / "user.py").write_text(
        "import ptx\n"
        "ptx.semaphore.wait(0, 1, scope='sys', group=(1, 64))\n"
        "ptx.fence('sc', 'gpu'); ptx.fence.proxy_async()\n"
        "ptx.semaphore.wiat(0, 1)\n"
        "ptx.semaphore.wait(0, 1, scop='sys')\n"
        "ptx.fence('sc', 'device')\n"
    )
    options = ["--config-file=", f"--cache-dir={tmp_path}/cache", "--no-site-packages"]
    out, _, _ = api.run([*options, str(tmp_path / "user.py")])
    assert [line.split(":")[1] for line in out.splitlines() if ": error" in line] == ["4", "5", "6"]
