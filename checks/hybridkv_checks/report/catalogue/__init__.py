"""The catalogue gives each finding's level, meaning, usual causes and default hint.

To add a finding, add its code to `codes.py` and its entry to its command's file, and make it with
`Finding.of`. Then run `python -m hybridkv_checks.report.catalogue > docs/findings.md`.
"""

from typing import cast

from hybridkv_checks.report.catalogue.cache import VERIFY_CACHE
from hybridkv_checks.report.catalogue.codes import Code
from hybridkv_checks.report.catalogue.common import AGAINST, ANY_COMMAND
from hybridkv_checks.report.catalogue.doctor import DOCTOR
from hybridkv_checks.report.catalogue.entry import Entry, Level
from hybridkv_checks.report.catalogue.hunt import HUNT
from hybridkv_checks.report.catalogue.layout import LAYOUT
from hybridkv_checks.report.catalogue.selftest import SELFTEST
from hybridkv_checks.report.catalogue.soak import SOAK
from hybridkv_checks.report.catalogue.sweep import SWEEP
from hybridkv_checks.report.catalogue.tables import SCAN_TABLES
from hybridkv_checks.report.catalogue.transfer import DIFF, VERIFY_TRANSFER

__all__ = ["CATALOGUE", "SECTIONS", "Code", "Entry", "Level", "meaning_of"]

SECTIONS = {
    "verify-transfer": VERIFY_TRANSFER,
    "verify-cache": VERIFY_CACHE,
    "diff": DIFF,
    "scan-tables": SCAN_TABLES,
    "layout": LAYOUT,
    "sweep": SWEEP,
    "soak": SOAK,
    "hunt": HUNT,
    "selftest": SELFTEST,
    "doctor": DOCTOR,
    "--against": AGAINST,
    "Any command": ANY_COMMAND,
}
"""Each code stands once, under the heading that it has in the manual."""
CATALOGUE = {code: entry for section in SECTIONS.values() for code, entry in section.items()}


def meaning_of(code: str) -> str:
    """A stored report may have any code, and one that is not listed has an empty meaning."""
    entry = CATALOGUE.get(cast(Code, code))
    return entry.meaning if entry else ""
