"""What each command makes of the table, above all on a release that is not supported."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from hybridkv.compat.known_bugs import KNOWN_BUGS, PairFacts, Side, State, matches
from hybridkv.compat.releases import NEWEST, SUPPORTED
from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig, plan_pair
from hybridkv_checks import Workload
from hybridkv_checks.compare.differences import NullEntry
from hybridkv_checks.compare.known_bugs import known_bug
from hybridkv_checks.compare.ledger import Ledger
from hybridkv_checks.selftest import healthy
from tests.compare.test_judging import CLEAN, PART, WRONG
from tests.doctor.stand_ins import outcome
from tests.doctor.test_reachability import examine_pair
from tests.layout.support import NIXL, codes, made_up_plan, report_of
from tests.report.test_text import forms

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


PADDING = "padded-one-token-prompt"
WRONG_STEP = msgspec.structs.replace(CLEAN, continuation=WRONG)
PADDED = msgspec.structs.replace(WRONG_STEP, decode_padded=True)


def judged(*requests, vllm=f"{NEWEST}.0", allowed=(), pair=None):
    side = Side(vllm=vllm)
    pair = pair or PairFacts(prefill=side, decode=side, state=State(recurrent=True))
    ledger = Ledger(explain=lambda fault: known_bug(fault, pair), allowed=allowed)
    for request in (CLEAN, *requests):
        ledger.add(request)
    return ledger.report({"allowed": list(allowed)}, {})


@pytest.mark.parametrize(
    ("vllm", "label"), [(f"{NEWEST}.0", f"{PADDING}:"), (LATER, f"{PADDING}, {LAST_SEEN}:")]
)
def test_a_known_bug_fails_the_run_under_its_name(vllm, label):
    report = judged(PADDED, vllm=vllm)
    assert (report.verdict, codes(report)) == ("fail", ["continuation-mismatch"])
    assert label in report.summary
    assert report.findings[0].where["known_bugs"] == [PADDING]


def test_an_allowed_bug_is_a_warning_and_every_form_says_so(tmp_path, capsys):
    report = judged(PADDED, allowed=[PADDING])
    assert (report.verdict, codes(report)) == ("pass", ["known-bug-allowed"])
    assert report.evidence["comparisons"]["transfer"]["pass"] == 1
    written = forms(report, tmp_path, capsys)
    assert [name for name, text in written.items() if PADDING not in text.replace("\\", "")] == []


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        (WRONG_STEP, "continuation-mismatch"),
        (msgspec.structs.replace(PADDED, transfer=WRONG), "transfer-mismatch"),
    ],
    ids=["not its condition", "not its kind of damage"],
)
def test_allowing_a_bug_excuses_nothing_else(request_, code):
    report = judged(PADDED, request_, allowed=[PADDING])
    assert (report.verdict, codes(report)) == ("fail", [code, "known-bug-allowed"])
    assert PADDING not in report.summary


@pytest.mark.parametrize(("length", "verdict"), [(127, "pass"), (128, "fail"), (63, "fail")])
def test_the_window_edge_is_allowed_only_at_the_edge(length, verdict):
    plan = made_up_plan(family=None, connector=NIXL, window=64, block=64, vllm=f"{NEWEST}.0")
    nulls = [NullEntry("D", PART, (0, 1))]
    sizes = {"prompt_tokens": length, "prefilled": length, "first_query": length - 1}
    request = msgspec.structs.replace(CLEAN, null_entries=nulls, **sizes)
    report = judged(request, allowed=["nixl-window-edge"], pair=PairFacts.of_plans(plan, plan))
    assert report.verdict == verdict


@pytest.mark.parametrize("name", ["no-such-bug", "nixl-block-sizes"])
def test_only_a_bug_that_gives_wrong_state_can_be_allowed(name):
    with pytest.raises(UsageError, match=f"--allow {name} is no known bug"):
        Workload(allow=[name])


@pytest.mark.parametrize(("answered", "laps"), [(40, [None, 23]), (0, [None])])
def test_selftest_sends_the_default_scenario_and_allows_a_bug_openly(answered, laps, monkeypatch):
    def verify(pair, workload):
        return SimpleNamespace(workload=workload, evidence={"requests": answered})

    monkeypatch.setattr(healthy, "verify_transfer", verify)
    monkeypatch.setattr(healthy, "scan_tables", lambda pair, **options: options)
    allow = ["nixl-window-edge"]
    *runs, scan = healthy.HealthySetup(PairConfig(), allow).reports(None, 125)
    assert [run.workload.requests for run in runs] == laps
    assert all(not run.workload.lengths and run.workload.allow == allow for run in runs)
    assert scan == {"requests": 62, "allow": allow}


def manual_row(bug):
    releases = ", ".join(str(release) for release in SUPPORTED if bug.is_in(release))
    connectors = ", ".join(f"`{name}`" for name in bug.connectors) or "Any, or none"
    message = bug.message.format(connector="it")
    command = f"`{bug.command}`" + (f" beside `{bug.server}`" if bug.server else "")
    cells = [f"`{bug.name}`", connectors, releases, message[0].upper() + message[1:], command]
    return f"| {' | '.join(cells)} |"


@pytest.mark.parametrize(
    ("heading", "effect"),
    [
        ("Wrong state", "wrong-state"),
        ("Nothing moves", "bypassed"),
        ("An engine dies", "fatal"),
        ("Refused", "refused"),
    ],
)
def test_the_manual_has_the_table(heading, effect):
    page = (Path(__file__).parents[2] / "docs/known-bugs.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("| `")]
    assert rows == [manual_row(bug) for bug in KNOWN_BUGS.values() if bug.effect == effect]
