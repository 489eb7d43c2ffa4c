"""The catalogue lists exactly the codes that the source makes, and the manual is made from it.

mypy holds each code that reaches `Finding.of` to `Code`, however it was passed or built. These
tests hold `Code` to the catalogue, and see that the source has no other way to make a finding.
"""

import ast
import functools
import typing
from pathlib import Path

import pytest

from hybridkv.compat.known_bugs import KNOWN_BUGS
from hybridkv.faults import FAULTS
from hybridkv_checks import Finding, load_report, write_report
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.catalogue import CATALOGUE, SECTIONS, Code
from hybridkv_checks.report.catalogue.__main__ import manual_page
from hybridkv_checks.report.writers.share import share

ROOT = Path(__file__).parents[2]


@functools.cache
def nodes():
    """Returns every node of the source outside the catalogue, each with its file."""
    paths = [*ROOT.glob("checks/hybridkv_checks/**/*.py"), *ROOT.glob("cli/hybridkv_cli/**/*.py")]
    return [
        (path.relative_to(ROOT), node)
        for path in paths
        if path.parent.name != "catalogue"
        for node in ast.walk(ast.parse(path.read_text()))
    ]


def is_listed(node):
    return isinstance(node, ast.Constant) and node.value in CATALOGUE


def escapes_mypy(node):
    """Says whether the node can give a finding a code that is not checked against `Code`."""
    if isinstance(node, ast.Attribute):
        return node.attr == "code" and isinstance(node.ctx, ast.Store)
    if not isinstance(node, ast.Call):
        return False
    name = ast.unparse(node.func).rpartition(".")[2]
    code = next((keyword.value for keyword in node.keywords if keyword.arg == "code"), None)
    if name == "cast":
        return ast.unparse(node.args[0]) == "Code"
    # msgspec's `replace` takes any value. A sample's `outcome` is a dataclass, which mypy checks.
    if name == "replace" and code is not None:
        return not is_listed(code) and ast.unparse(node.args[0]) != "outcome"
    return name == "Finding" and not is_listed(code)


def test_the_type_and_the_catalogue_have_the_same_codes_once_each():
    listed = [code for section in SECTIONS.values() for code in section]
    assert sorted(listed) == sorted(typing.get_args(Code))


def test_the_source_makes_no_finding_with_an_unchecked_code():
    assert [f"{path}:{node.lineno}" for path, node in nodes() if escapes_mypy(node)] == []


@pytest.mark.parametrize(
    "line",
    [
        'Finding(code="unlisted", severity="note", message="")',
        'Finding(code=f"live-entry-{end}", severity="error", message="")',
        "records.Finding(**fields)",
        'replace(finding, code="unlisted")',
        'finding.code = "unlisted"',
        "Finding.of(cast(Code, word), message)",
    ],
)
def test_each_way_around_the_type_is_seen(line):
    assert any(map(escapes_mypy, ast.walk(ast.parse(line))))


def test_the_source_uses_every_code():
    used = {node.value for _, node in nodes() if is_listed(node)}
    assert CATALOGUE.keys() - used == set()


def test_a_finding_is_made_only_at_a_level_that_its_entry_has():
    for path, node in nodes():
        if isinstance(node, ast.Call) and node.args and is_listed(node.args[0]):
            given = [keyword.value for keyword in node.keywords if keyword.arg == "level"]
            levels = {
                word.value
                for value in given
                for word in ast.walk(value)
                if isinstance(word, ast.Constant) and isinstance(word.value, str)
            }
            assert levels <= {*CATALOGUE[node.args[0].value].levels}, f"{path}:{node.lineno}"


def test_planted_faults_and_known_bugs_name_listed_codes():
    codes = {fault.code for fault in FAULTS.values()}
    codes |= {bug.finding for bug in KNOWN_BUGS.values() if bug.finding}
    assert codes - CATALOGUE.keys() == set()


def test_the_manual_is_made_from_the_catalogue():
    command = "python -m hybridkv_checks.report.catalogue > docs/findings.md"
    assert (ROOT / "docs/findings.md").read_text() == manual_page(), f"Run `{command}`."


def test_a_finding_takes_its_level_and_hint_from_the_catalogue():
    gap = Finding.of("hidden-by-known", "Something was hidden.")
    assert (gap.severity, gap.gap) == ("warning", True)
    assert Finding.of("block-leak", "A leak.").hint == CATALOGUE["block-leak"].hint != ""
    assert Finding.of("block-leak", "A leak.", "").hint == ""


def test_a_users_own_code_and_keys_survive_a_file(tmp_path):
    where = {"layer": 3, "shelf": ["top"]}
    own = Finding(code="my-own-code", severity="error", message="It is wrong.", where=where)
    report = ReportBuilder([own], evidence={"apples": 2}).conclude("mine", {}, passed="")
    write_report(report, tmp_path)
    assert load_report(tmp_path / "report.json") == report
    assert "`my-own-code`" in share(report)
