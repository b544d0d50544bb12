"""The plugin loads with TVM, and only adds to it."""

import doctest
import functools
import inspect
import os
import subprocess
import sys
import textwrap

import pytest
import tvm
from tvm.backend.cuda.codegen.registry import CODEGEN_REGISTRY
from tvm.script import tirx as T

import tirx_sync
from support.scaffold import kernel_of
from tirx_sync import _plugin
from tirx_sync.compiler.options import current
from tirx_sync.compiler.registry import INTRINSICS

STOCK_KERNEL = """
    import tvm
    from tvm.script import tirx as T

    @T.prim_func
    def kernel(A: T.Buffer((128,), "uint32"), B: T.Buffer((128,), "uint32")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        bar = T.alloc_shared((2,), "uint64")
        seen = T.local_scalar("uint32")
        T.ptx.mbarrier.init.shared.b64(bar.ptr_to([0]), 1)
        T.ptx.bar.sync(0, 128)
        T.ptx.barrier.sync(1, 128)
        T.ptx.barrier.cluster.arrive()
        T.ptx.barrier.cluster.wait()
        T.ptx.fence.acq_rel.gpu()
        T.ptx["red.relaxed.gpu.global.add.u32"](B.ptr_to([0]), 1)
        T.ptx.elect_sync(seen, seen, 0xFFFFFFFF)
        T.cuda.wait_until(seen, B.ptr_to([1]), seen == 1, ptx_type="u32")
        B[tid] = A[tid]

    reparsed = tvm.script.from_source(kernel.script())
    tvm.ir.assert_structural_equal(reparsed, kernel)
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
    with target:  # Without the plugin, a host that has a driver and no GPU needs this.
        print(tvm.compile(reparsed, target, tir_pipeline="tirx").mod.imports[0].inspect_source())
    print(hasattr(T.ptx, "semaphore"))
"""


def run(tmp_path, source, **env):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.run(
        [sys.executable, script], env=os.environ | env, capture_output=True, text=True, check=True
    ).stdout.splitlines()


def test_a_stock_kernel_has_the_same_cuda_with_and_without_the_plugin(tmp_path):
    *with_plugin, loaded = run(tmp_path, STOCK_KERNEL)
    *without, disabled = run(tmp_path, STOCK_KERNEL, TIRX_SYNC_AUTOLOAD="0")
    assert (loaded, disabled) == ("True", "False")
    assert with_plugin == without


def test_a_module_of_the_package_may_be_imported_before_tvm(tmp_path):
    source = """
        import tirx_sync.intrinsics.semaphore
        from tvm.script import tirx as T
        print(T.ptx.semaphore.wait)
    """
    assert run(tmp_path, source) == ["<T.ptx.semaphore.wait>"]


def test_an_unsupported_tvm_gives_one_warning(monkeypatch):
    monkeypatch.setattr(tvm, "__version__", "0.26.0")
    with pytest.warns(UserWarning, match=r"needs apache-tvm 0\.27, and this is 0\.26\.0") as seen:
        _plugin.autoload()
    assert len(seen) == 1


@pytest.mark.parametrize("op", [op for op, i in INTRINSICS.items() if i.path[0] != "_"])
def test_an_intrinsic_is_a_typed_and_documented_op_with_a_codegen_rule(op):
    path = INTRINSICS[op].path
    public = functools.reduce(getattr, path.split("."), T.ptx)
    assert tvm.ir.Op.get(op).name in CODEGEN_REGISTRY
    assert all(p.annotation is not p.empty for p in inspect.signature(public).parameters.values())
    examples = doctest.DocTestParser().get_examples(public.__doc__)
    assert any(f"T.ptx.{path}(" in example.source for example in examples)


def test_a_pipeline_without_lowering_compiles_single_instructions_and_refuses_the_rest():
    def build(call):
        @T.prim_func(s_tir=True)
        def kernel(A: T.Buffer((32,), "uint32")):
            for _ in T.thread_binding(32, "threadIdx.x"):
                call(A.ptr_to([0]))

        target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
        return tvm.compile(kernel, target).mod.imports[0].inspect_source()

    assert "red.relaxed.gpu.global.add.u32" in build(lambda word: T.ptx.red(word, 1))
    with pytest.raises(ValueError, match='tir_pipeline="tirx"'):
        build(lambda word: T.ptx.semaphore.wait(word, 1))


def test_lower_leaves_only_stock_ops_and_keeps_the_line():
    kernel = kernel_of(lambda o: T.ptx.semaphore.signal(o.word))
    script = tirx_sync.lower(kernel, "sm_90a").script()
    assert "T.ptx.sync_" not in script
    assert script.index("T.cuda.cta_sync()") < script.index("T.ptx.red(")


def test_a_misspelt_name_lists_the_real_ones():
    with pytest.raises(AttributeError, match=r"no 'post'.*'signal'"):
        _ = T.ptx.semaphore.post


def test_the_two_argument_compose_layout_equals_the_stock_form():
    tile = T.TileLayout(T.S[(128, 64) : (64, 1)])
    layout = T.ComposeLayout(T.SwizzleLayout(3, 2, 3), tile)
    tvm.ir.assert_structural_equal(layout, T.ComposeLayout(3, 2, 3, tile))
    assert isinstance(layout, T.ComposeLayout)


def test_options_nest_over_the_environment(monkeypatch):
    monkeypatch.setenv("TIRX_SYNC_WATCHDOG_MS", "250")
    with tirx_sync.options(check="error"):
        assert (current().check, current().watchdog_ms) == ("error", 250)
        with tirx_sync.options(watchdog_ms=None):
            assert (current().check, current().watchdog_ms) == ("error", None)
    assert current().check == "warn"


@pytest.mark.parametrize("bad", [{"check": "loud"}, {"watchdog_ms": 0}, {"watchdog_ms": "1"}])
def test_a_bad_option_is_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))), tirx_sync.options(**bad):
        pass
