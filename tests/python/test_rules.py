import pickle
import re
from pathlib import Path

import pytest
from tvm.script import tirx as T

import tirx_sync
from tirx_sync import SyncError, rules
from tirx_sync.sim import Report
from tirx_sync.sim.findings import catalogue

ROOT = Path(__file__).parents[2]
HYPHENATED = re.compile(r'"([a-z][a-z0-9]*(?:-[a-z0-9]+)+)(?:/[a-z0-9-]+)?"')
KIND = re.compile(r'"([a-z0-9-]+/[a-z0-9-]+)"')
FIRST_ARGUMENT = re.compile(r'\b(?:finding|rule|Reject)\(\s*"([a-z0-9-]+)"')
NOT_RULES = {"load-has-run", "tirx-kernels", "tirx-sync", "utf-8", "site-packages", "dist-packages"}


def sources():
    paths = [*ROOT.glob("python/**/*.py"), *ROOT.glob("src/**/*.cc"), *ROOT.glob("src/**/*.h")]
    return {path: path.read_text("utf-8") for path in paths if path.name != "rules.py"}


def test_every_rule_in_the_sources_is_in_the_catalogue():
    named = set()
    for path, text in sources().items():
        named.update(FIRST_ARGUMENT.findall(text))
        if not {"cli", "toolchain"} & set(path.relative_to(ROOT).parts):  # They name options.
            named.update(HYPHENATED.findall(text))
    assert named - NOT_RULES - rules.RULES.keys() == set()


def test_every_rule_in_the_catalogue_is_in_the_sources():
    text = "".join(sources().values())
    assert [name for name in rules.RULES if not re.search(f'"{name}["/]', text)] == []


def test_the_core_and_the_catalogue_of_words_have_the_same_kinds():
    core = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.cc"))
    worded = {*catalogue.CONFLICTS, *catalogue.FINDINGS, *catalogue.NOTES, *catalogue.CAUSES}
    assert set(KIND.findall(core)) == {kind for kind in worded if "/" in kind}


def test_the_manual_has_each_rule_once_and_as_the_catalogue_has_it():
    manual = (ROOT / "docs" / "rules.md").read_text("utf-8")
    assert manual == rules.with_current_tables(manual), "python -m tirx_sync.rules docs/rules.md"
    assert sorted(re.findall(r"^\| `([a-z0-9-]+)` \|", manual, re.M)) == sorted(rules.RULES)


def test_a_finding_has_the_severity_and_the_fix_of_its_rule_unless_told_otherwise():
    plain = rules.finding("alias-fence", "message")
    assert (plain.severity, plain.fix) == ("warning", "Put T.ptx.fence.proxy_alias() between them.")
    assert rules.finding("data-race", "message").severity == "error"
    special = rules.finding("data-race", "message", fix="wait", downgraded=True, seed=3)
    assert (special.severity, special.fix, special.seed) == ("warning", "wait", 3)


@pytest.mark.parametrize("names", ["data-race", ["data-race"], iter(["data-race"] * 2)])
def test_rules_are_named_singly_or_in_any_iterable(names):
    assert rules.validate(names) == {"data-race"}


@pytest.mark.parametrize("names", ["data_race", ["tmem-leak", "race"], [3], 3, [["data-race"]]])
def test_what_is_not_a_rule_is_refused_with_the_nearest_names(names):
    with pytest.raises(SyncError, match=r"(?s)ignore names .* not a rule.*data-race"):
        rules.validate(names)


def test_a_kernel_may_ignore_a_rule_of_the_simulator():
    @T.prim_func
    def kernel():
        T.func_attr({"tirx_sync.ignore": ["data-race", "tmem-leak"]})
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])

    assert rules.ignored_by(kernel) == {"data-race", "tmem-leak"}
    assert tirx_sync.check(kernel, "sm_90a") == []


def test_an_error_keeps_its_report_when_pickled():
    finding = rules.finding("data-race", "message")
    assert SyncError(finding).report is None
    copy = pickle.loads(pickle.dumps(SyncError(finding, report=Report([finding], steps=7))))
    assert (copy.findings, copy.report) == ([finding], Report([finding], steps=7))
