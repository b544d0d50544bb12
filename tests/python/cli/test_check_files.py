"""`tirx-sync check` on files and folders as projects have them."""

import io
import json
import re
import sys

import pytest

from tirx_sync.cli import main

KERNEL = """\
from tvm.script import tirx as T
{}
@T.prim_func
def kernel():
    T.device_entry()
    T.cta_id([1])
    tx = T.thread_id([128])
    if tx < THREADS:
        T.cuda.cta_sync()
"""
FAULTY = KERNEL.format("THREADS = 32")
ACCENTED = FAULTY.replace("sync()", "sync()  # größe")
RULE = "[divergent-barrier]"


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(files, *arguments):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            status = main(["check", *(arguments or files)])
        except SystemExit as exit:
            status = exit.code
        out, err = capfd.readouterr()
        assert "Traceback" not in err
        return status, out, err

    return run


@pytest.mark.parametrize("order", [("a/k.py", "b/k.py"), ("b/k.py", "a/k.py")])
def test_each_file_imports_its_own_neighbours(check, order):
    files = dict.fromkeys(order, KERNEL.format("from config import THREADS"))
    files |= {"a/config.py": "THREADS = 128", "b/config.py": "THREADS = 32"}
    status, out, _ = check(files, *order)
    assert status == 1 and "b/k.py:9" in out and "a/k.py" not in out


@pytest.mark.parametrize(
    "name, content, reason",
    [
        ("bad.py", "import sys\nsys.exit(0)", "bad.py:2: it calls sys.exit(0)"),
        ("bad.py", "import os\nos._exit(0)", "ended its process"),
        ("bad.py", "import absent", "bad.py:1: ModuleNotFoundError: No module named 'absent'"),
        ("bad.py", "import json\njson.loads('')", "bad.py:2: JSONDecodeError"),
        ("bad.py", "\ndef f(:", "line 2"),
        ("bad.py", FAULTY.encode("utf-16"), "save it as UTF-8"),
        ("bad.py", ACCENTED.encode("cp1252"), "save it as UTF-8"),
        ("bad.cu", "// It's CUDA.", "bad.cu is not valid Python"),
        ("bad.cubin", b"\x7fELF\0\xff", "bad.cubin is not valid Python"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_cannot_be_imported_fails_and_hides_no_other(check, name, content, reason):
    status, out, err = check({name: content, "k.py": FAULTY})
    assert status == 2 and reason in err
    assert RULE in out and "1 file not fully checked" in out


def test_the_kernels_before_an_exit_are_checked(check):
    status, out, _ = check({"k.py": FAULTY + "raise SystemExit"})
    assert status == 2 and RULE in out


def test_a_file_sees_none_of_our_arguments_and_cannot_spoil_our_output(check):
    preamble = "import argparse, os; argparse.ArgumentParser().parse_args(); os.write(1, b'!')\n"
    status, out, _ = check({"k.py": preamble + FAULTY}, "k.py", "--format=json")
    assert status == 1 and len(json.loads(out)) == 1


@pytest.mark.parametrize("init", ["", "from .sub import k"])
@pytest.mark.parametrize("module", ["..sizes", "pkg.sizes"])
@pytest.mark.parametrize("arguments", [(), ("src",), ("src/pkg/sub/k.py:kernel",)])
def test_a_package_is_imported_as_one(check, init, module, arguments):
    files = {
        "src/pkg/__init__.py": init,
        "src/pkg/sizes.py": "THREADS = 32",
        "src/pkg/sub/__init__.py": "",
        "src/pkg/sub/k.py": KERNEL.format(f"from {module} import THREADS"),
    }
    status, out, _ = check(files, *arguments)
    assert status == 1 and out.count(RULE) == 1


@pytest.mark.parametrize("package, module", [("p", ".sizes"), ("p", "p.sizes"), ("json", ".sizes")])
def test_a_package_needs_no_init_and_no_name_of_its_own(check, package, module):
    kernel = KERNEL.format(f"from {module} import THREADS")
    status, out, _ = check({f"{package}/k.py": kernel, f"{package}/sizes.py": "THREADS = 32"})
    assert status == 1 and RULE in out


def test_a_folder_leaves_out_programs_and_environments(check):
    others = ("setup.py", "p/__main__.py", ".git/a.py", "env/a.py", "env/pyvenv.cfg", "a.txt")
    status, out, _ = check({"p/k.py": FAULTY, **dict.fromkeys(others, "1 / 0")}, ".")
    assert status == 1 and RULE in out


def test_a_folder_follows_links_and_enters_each_place_once(check, tmp_path):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / "linked").symlink_to(tmp_path / "theirs")
    (tmp_path / "ours" / "loop").symlink_to(tmp_path / "ours")
    status, out, _ = check({"theirs/k.py": FAULTY}, "ours")
    assert status == 1 and out.count(RULE) == 1


def test_files_without_a_kernel_are_noted_and_alone_are_an_error(check):
    status, _, err = check({"a.py": "", "k.py": KERNEL.format("THREADS = 128")})
    assert status == 0 and "a.py has no prim_func" in err
    assert check({"a.py": "", "b.py": ""})[0] == 2


@pytest.mark.parametrize(
    "content",
    [
        ACCENTED.replace("\n", "\r\n").encode("utf-8-sig"),
        ("# coding: latin-1\n" + ACCENTED).encode("latin-1"),
        ACCENTED.replace("    ", "\t").encode(),
    ],
    ids=["from Windows", "latin-1", "tabs"],
)
def test_a_file_is_read_as_python_reads_it_and_quoted_to_any_terminal(check, content, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert check({"K.PY": content}, ".")[0] == 1
    out.seek(0)
    assert "T.cuda.cta_sync()  # gr\\xf6\\xdfe" in out.read()


FACTORY = """\
import dataclasses, functools
from tvm.script import tirx as T

def make(threads, arch=()):
    @T.prim_func
    def kernel():
        T.func_attr({"tirx_sync.arch": arch})
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([128])
        if tx < threads:
            T.cuda.cta_sync()
    return kernel
"""
BLACKWELL = """\
from tvm.script import tirx as T

@T.prim_func
def kernel():
    T.func_attr({})
    T.device_entry()
    T.cta_id([1])
    T.thread_id([32])
    T.ptx.tcgen05.fence.after_thread_sync()
"""


def test_kernels_are_found_in_containers_and_named(check):
    held = """
@dataclasses.dataclass
class Config:
    kernel: object
class Suite:
    cases = {"deep": (None, [Config(make(64))])}
FINE = [make(128)]
FINE.append(FINE)
TABLE = {(1, 2): make(32)}
"""
    status, out, err = check({"k.py": FACTORY + held})
    assert status == 1 and out.count(RULE) == 2 and "skipped" not in err
    assert "(TABLE[(1, 2)])" in out and "(Suite.cases['deep'][1][0].kernel)" in out


def test_what_makes_kernels_and_gave_none_is_named_with_the_way_to_include_it(check):
    others = """
def small(): return make(32)
def used(): return make(128)
def run(): return print(make(32))
def unused(n):
    return T.prim_func(n)
later = functools.partial(make, 32)
lazy = (make(n) for n in (32, 64))
FINE = used()
"""
    status, out, err = check({"k.py": FACTORY + others})
    assert (
        status == 0
        and "4 skipped" in out
        and "'k.py:unused(...)'" in err
        and "'k.py:list(lazy)'" in err
    )
    assert sorted(re.findall(r"skipped (\w+) in", err)) == ["later", "lazy", "small", "unused"]
    for name in ("small", "later", "lazy", "make(32, arch={'a': 'sm_80'}['a'])"):
        assert check({}, f"k.py:{name}")[0] == 1
    status, _, err = check({"k.py": FACTORY})
    assert status == 2 and "skipped make" in err


@pytest.mark.parametrize(
    "held",
    [
        "argparse.Namespace(kernel=make(32))",
        "collections.UserList([make(32)])",
        "numpy.array([None, make(32)], object)",
        "tvm.runtime.convert([make(32)])",
        "{'a': make(32)}.items()",
        "zip('a', [make(32)])",
        "functools.partial(print, make(32))",
        "(lambda kernel: lambda: kernel)(make(32))",
        "type('Slotted', (), {'__slots__': ['kernel']})(); HELD.kernel = make(32)",
    ],
)
def test_a_kernel_is_found_in_whatever_holds_it(check, held):
    source = f"{FACTORY}import argparse, collections, numpy, tvm\nFINE = make(128)\nHELD = {held}"
    status, out, _ = check({"k.py": source})
    assert status == 1 and out.count(RULE) == 1 and "HELD" in out


def test_no_form_of_factory_and_no_lost_definition_passes_in_silence(check):
    source = """
import library, tvm
from tvm.script import tirx as T
from tvm.script.tirx import prim_func as traced

try:
    def guarded(f): return T.prim_func(f)
finally:
    pass
class Op:
    def __init__(self, f): self.kernel = T.prim_func(f)
def aliased(f): return traced(f)
def parsed(text): return tvm.script.from_source(text)
def wrapper():
    kernel = library.make(32)
    return kernel
def unrelated(): return print(library.make(32))
TABLE = {"gemm": library.make}
@T.prim_func
def kept(data: T.handle):
    A = T.match_buffer(data, (1,), "float32")
    a_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
    A[0] = 0
if __name__ == "__main__":
    @T.prim_func
    def local(): T.evaluate(0)
@T.prim_func
def kernel(): T.evaluate(0)
"""
    files = {"library.py": FACTORY, "k.py": source + KERNEL.format("THREADS = 128")}
    status, _, err = check(files, "k.py")
    named = "guarded Op.__init__ aliased parsed wrapper unrelated TABLE['gemm'] local kernel"
    assert status == 0 and set(re.findall(r"skipped (\S+) in", err)) == set(named.split())


def test_a_factory_is_followed_through_other_modules_and_into_each_branch(check):
    library = (
        FACTORY
        + """
def outer(n): return inner(n)
def inner(n): return make(n)
class Op:
    @functools.cache
    def build(self): return make(32)
"""
    )
    source = """
import json, numpy, library, tvm
from tvm.script import tirx as T
from library import Op

def twice_removed(): return library.outer(32)
def compiled(): return tvm.compile(Op().build())
def fills(kernels): kernels.append(library.inner(32))
def constructed(body): return tvm.tirx.PrimFunc([], body)
def late():
    @T.jit
    def kernel(): T.evaluate(0)
    return kernel
def chooses(hopper):
    if hopper:
        @T.prim_func
        def kernel(A: T.Buffer((1,))): A[0] = 0
    else:
        @T.prim_func
        def kernel(A: T.Buffer((1,))): A[0] = 1
    return kernel
def reference(a): return json.dumps(numpy.sum(a)), isinstance(a, tvm.tirx.PrimFunc)
HOPPER = chooses(True)
"""
    status, _, err = check({"library.py": library, "k.py": source}, "k.py")
    named = "twice_removed compiled fills constructed late chooses"
    assert status == 0 and set(re.findall(r"skipped (\S+) in", err)) == set(named.split())
    _, _, err = check({"k.py": source + "REST = [chooses(False), library.make(128)]"})
    assert set(re.findall(r"skipped (\S+) in", err)) == {"constructed", "late"}


def test_every_target_counts_unless_the_kernel_names_its_own(check):
    status, out, _ = check({"k.py": BLACKWELL}, "k.py", "--arch=sm_90a", "--arch=sm_100a")
    assert status == 1 and out.count("[unsupported-target]") == 1 and "sm_90a" in out
    own = BLACKWELL.replace("{}", '{"tirx_sync.arch": ["sm_100a", "sm_103a"]}')
    assert check({"k.py": own}, "k.py", "--arch=sm_90a")[:2] == (0, "0 errors, 0 warnings\n")
    status, _, err = check({"k.py": own.replace("sm_103a", "sm_999")})
    assert status == 2 and "sm_999" in err


def test_ptxas_has_its_say(check):
    advised = "from support.advised_kernels import multiply\nkernel = multiply('print')"
    status, out, _ = check({"k.py": advised}, "k.py", "--arch=sm_90a")
    assert status == 0 and "[wgmma-serialized]" in out and "left over" in out
    foreign = "from support.stock_kernels import calling\nkernel = calling('\\n#include <no.h>\\n')"
    status, out, err = check({"k.py": foreign})
    assert status == 0 and "1 skipped" in out and "no.h" in err


def test_a_projects_defaults_apply_from_any_of_its_folders(check, monkeypatch):
    table = """[tool.tirx-sync]
arch = "sm_90a"
paths = ["src"]
exclude = ["old"]
ignore = ["divergent-barrier"]
format = "json"
"""
    files = {"src/a.py": BLACKWELL, "src/b.py": FAULTY, "src/old/c.py": "1 / 0"}
    files["pyproject.toml"] = table.replace("\n", "\r\n").encode("utf-8-sig")
    status, out, _ = check(files, "--format=json")
    assert status == 1 and [each["rule"] for each in json.loads(out)] == ["unsupported-target"]
    monkeypatch.chdir("src")
    assert check({}, "--arch=sm_100a")[:2] == (0, "[]\n")


@pytest.mark.parametrize(
    "line, reason",
    [
        ("archs = 'sm_90'", "no key 'archs'"),
        ("arch = 90", "got 90"),
        ("arch = []", "must name a target"),
        ("arch = 'hopper'", "'hopper'"),
        ("ignore = ['tmem-lek']", "tmem-leak"),
        ("format = 'xml'", "'xml'"),
        ("arch", "line 2"),
    ],
)
def test_a_faulty_table_is_refused(check, line, reason):
    status, _, err = check({"pyproject.toml": f"[tool.tirx-sync]\n{line}\n"}, "k.py")
    assert status == 2 and "pyproject.toml" in err and reason in err
