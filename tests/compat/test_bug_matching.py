"""What each command makes of the table, above all on a release that is not supported."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from hybridkv.compat.known_bugs import KNOWN_BUGS, PairFacts, Side, matches
from hybridkv.compat.releases import NEWEST, SUPPORTED
from hybridkv.launch import PairConfig, plan_pair
from hybridkv_checks.compare.ledger import Ledger
from hybridkv_checks.selftest import healthy
from tests.compare.test_judging import CLEAN, WRONG
from tests.doctor.stand_ins import outcome
from tests.doctor.test_reachability import examine_pair
from tests.layout.support import NIXL, codes, made_up_plan, report_of

LAST_SEEN = f"last seen in {NEWEST}"
LATER = f"{NEWEST.major}.{NEWEST.minor + 1}.0"
unsupported = pytest.mark.parametrize("vllm", [LATER, f"{NEWEST}.1.dev7+gabc", "nightly"])


def cautions(monkeypatch, vllm, toy, connector):
    monkeypatch.setattr("hybridkv.launch.planning.plan.installed_vllm", lambda: vllm)
    told = []
    config = PairConfig(model=f"toy:{toy}", connector=connector, device="cpu")
    plan_pair(config).check_connector(told.append)
    return told


def test_the_table_imports_nothing_heavy():
    script = "import sys, hybridkv.compat.known_bugs; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert loaded.isdisjoint({"torch", "vllm", "hybridkv.launch", "hybridkv_checks"})


def test_every_row_is_in_a_supported_release():
    assert [name for name, bug in KNOWN_BUGS.items() if not any(map(bug.is_in, SUPPORTED))] == []


@pytest.mark.parametrize("release", SUPPORTED, ids=str)
def test_no_row_applies_where_only_the_connector_is_known(release):
    side = Side(vllm=f"{release}.0")
    for connector in {name for bug in KNOWN_BUGS.values() for name in bug.connectors}:
        assert matches(PairFacts(prefill=side, decode=side, connectors=[connector])) == []


def test_the_launchers_caution_has_the_name_and_the_command(monkeypatch):
    (caution,) = cautions(monkeypatch, f"{NEWEST}.1+cu130", "gemma3", "nixl")
    assert "(nixl-window-edge)" in caution and KNOWN_BUGS["nixl-window-edge"].command in caution


@unsupported
def test_the_launcher_only_cautions_on_an_unsupported_release(vllm, monkeypatch):
    (wrong,) = cautions(monkeypatch, vllm, "gemma3", "nixl")
    by_class = "json:LMCacheConnectorV1"
    assert cautions(monkeypatch, vllm, "nemotron-h", by_class) == []
    given = ("--kv-transfer-config", '{"kv_connector": "LMCacheConnectorV1"}')
    told = []
    plan_pair(PairConfig(device="cpu", vllm_args=given)).check_connector(told.append)
    (refused,) = told
    assert all(line.startswith("warning: ") and LAST_SEEN in line for line in (wrong, refused))
    assert cautions(monkeypatch, vllm, "lfm2", "nixl") == []


@unsupported
@pytest.mark.parametrize(
    ("prefill", "decode", "code"),
    [
        ({"window": 64}, {"window": 64}, "transfer-unsafe"),
        ({"window": 64, "block": 128}, {"window": 64}, "transfer-unsafe"),
        ({"block": 128}, {}, "transfer-impossible"),
    ],
)
def test_layout_is_inconclusive_on_an_unsupported_release(vllm, prefill, decode, code):
    both = {"family": None, "connector": NIXL, "vllm": vllm}
    report = report_of(made_up_plan(**both, **prefill), made_up_plan(**both, **decode))
    assert (report.verdict, codes(report)[0]) == ("inconclusive", code)
    assert LAST_SEEN in report.summary


@unsupported
def test_doctor_is_inconclusive_on_an_unsupported_release(vllm):
    both = {"connector": "nixl", "vllm": vllm}
    report = examine_pair(both, both | {"dtype": "bfloat16"})
    assert outcome(report) == ("inconclusive", "agreement: settings-differ")
    assert LAST_SEEN in report.findings[0].text()


@pytest.mark.parametrize(
    ("vllm", "draft_tokens", "lengths", "label"),
    [
        (f"{NEWEST}.0", 2, [1], "(padded-one-token-prompt)"),
        (LATER, 2, [1], f"(padded-one-token-prompt, {LAST_SEEN})"),
        (f"{NEWEST}.0", 0, [1], None),
        (f"{NEWEST}.0", 2, [1, 10], None),
    ],
)
def test_a_finding_blames_padding_only_where_that_explains_it(vllm, draft_tokens, lengths, label):
    ledger = Ledger()
    for length in lengths:
        sizes = {"prompt_tokens": length, "prefilled": length - 1, "first_query": length - 1}
        ledger.add(msgspec.structs.replace(CLEAN, continuation=WRONG, **sizes))
    environment = {"vllm": vllm, "decode": {"draft_tokens": draft_tokens}}
    finding = ledger.report(environment, {}).findings[0]
    assert finding.code == "continuation-mismatch"
    assert label in finding.hint if label else "padded" not in finding.hint


@pytest.mark.parametrize(("vllm", "lengths", "scans"), [("0.35.0", (5,), 0), ("0.36.0", (), 1)])
def test_selftest_avoids_a_bug_only_until_it_is_fixed(vllm, lengths, scans, monkeypatch):
    monkeypatch.setattr(healthy, "verify_transfer", lambda pair, workload: workload.lengths)
    monkeypatch.setattr(healthy, "scan_tables", lambda pair, requests: "scan")
    avoidance = healthy.Avoidance(KNOWN_BUGS["nixl-copied-groups"], (5,), scans=False)
    pair = SimpleNamespace(plan=SimpleNamespace(vllm_version=vllm))
    asked = list(healthy.HealthySetup(PairConfig(), avoidance).reports(pair, 24))
    assert (asked[0], asked.count("scan")) == (lengths, scans)


def manual_row(bug):
    releases = ", ".join(str(release) for release in SUPPORTED if bug.is_in(release))
    connectors = ", ".join(f"`{name}`" for name in bug.connectors) or "Any, or none"
    message = bug.message.format(connector="it")
    command = f"`{bug.command}`" + (f" beside `{bug.server}`" if bug.server else "")
    cells = [f"`{bug.name}`", connectors, releases, message[0].upper() + message[1:], command]
    return f"| {' | '.join(cells)} |"


@pytest.mark.parametrize(
    ("heading", "effect"),
    [("Wrong state", "wrong-state"), ("Nothing moves", "bypassed"), ("Refused", "refused")],
)
def test_the_manual_has_the_table(heading, effect):
    page = (Path(__file__).parents[2] / "docs/known-bugs.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("| `")]
    assert rows == [manual_row(bug) for bug in KNOWN_BUGS.values() if bug.effect == effect]
