import json

import pytest

from tirx_sync.cli import main

SOURCE = """\
from tvm.script import tirx as T


@T.prim_func
def kernel():
    T.device_entry()
    T.cta_id([1])
    tx = T.thread_id([128])
    bar = T.shared_scalar("uint64")
    {}
"""
SOUND = "T.cuda.cta_sync()"
DOUBTFUL = "T.ptx.bar.sync(1, 64)"
FAULTY = "if tx < 32: T.cuda.cta_sync()"
REFUSED = "T.ptx.mbarrier.init(T.address_of(bar), 0)"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*options, **files):
        for name, line in files.items():
            (tmp_path / f"{name}.py").write_text(SOURCE.format(line))
        status = main(["check", *(f"{name}.py" for name in files), *options])
        return status, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "line, status, text",
    [
        (SOUND, 0, "0 errors, 0 warnings\n"),
        (DOUBTFUL, 0, "0 errors, 1 warning\n"),
        (FAULTY, 1, "one.py:10: error: a CTA barrier"),
        (REFUSED, 1, "[mbarrier-count]"),
    ],
)
def test_only_errors_fail_the_command(check, line, status, text):
    result, out = check(one=line)
    assert result == status
    assert text in out


def test_json_lists_the_findings_of_every_file(check, tmp_path):
    status, out = check("--format", "json", first=REFUSED, second=SOUND, third=FAULTY)
    assert status == 1
    assert [(each["rule"], each["file"], each["line"]) for each in json.loads(out)] == [
        ("mbarrier-count", str(tmp_path / "first.py"), 10),
        ("divergent-barrier", str(tmp_path / "third.py"), 10),
    ]


def test_an_annotation_is_one_escaped_line_with_a_relative_path(check):
    _, out = check("--format", "github", **{"a,b": FAULTY})
    (line,) = out.splitlines()
    assert line.startswith("::error file=a%2Cb.py,line=10,title=divergent-barrier::a CTA barrier")
    assert "%0Afix: " in line


def test_a_missing_file_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "absent.py"])
    assert "no such file" in capsys.readouterr().err
