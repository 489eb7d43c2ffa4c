import re
from pathlib import Path

from hybridkv.faults import FAULTS
from hybridkv_checks.tables.violations import HINTS

ROOT = Path(__file__).parents[2]


def test_every_finding_code_is_in_the_manual():
    codes = {*HINTS, *(fault.code for fault in FAULTS.values())}
    for source in (ROOT / "checks").rglob("*.py"):
        if {"sweep", "soak", "doctor"}.isdisjoint(source.parts):
            codes.update(re.findall(r'\bcode="([a-z-]+)"', source.read_text()))
    manual = (ROOT / "docs/findings.md").read_text()
    assert {code for code in codes if f"| `{code}`" not in manual} == set()


def test_doctors_codes_are_those_in_its_manual():
    sources = "".join(s.read_text() for s in (ROOT / "checks/hybridkv_checks/doctor").glob("*.py"))
    manual = (ROOT / "docs/install.md").read_text().split("### Findings")[1].split("\n## ")[0]
    listed = set(re.findall(r"`([a-z]+(?:-[a-z]+)+)`(?=[^|]*\| )", manual)) - {"lm-eval"}
    assert set(re.findall(r'\bcode="([a-z-]+)"', sources)) <= listed
    assert {code for code in listed if f'"{code}"' not in sources} == set()
