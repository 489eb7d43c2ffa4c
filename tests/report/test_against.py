"""Only new errors fail, and a known one never covers for another."""

import json
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from hybridkv.errors import UsageError
from hybridkv.state.capture_file import save_capture
from hybridkv_checks import Finding, judge_against, load_report, write_report
from hybridkv_checks.verify.driver import Route
from hybridkv_checks.verify.routes import join_routes
from hybridkv_cli.main import main
from tests.report.samples import SAME, compared, request, row, scan, selftest, sweep, transfer
from tests.state.pools import damaged, healthy
from tests.tables.engine_model import FULL, WINDOW

BUG = compared(("ssm", 0, 0))
STRUCK, CLEAN = request(transfer=BUG), request()
EARLIER = transfer(STRUCK, request(20))


def judged(report, earlier=EARLIER):
    report = judge_against(report, earlier)
    return report.verdict, [(finding.standing, finding.code) for finding in report.findings]


def gone(report, earlier=EARLIER):
    against = judge_against(report, earlier).against
    return len(against.fixed), len(against.not_rechecked)


def test_a_known_error_passes_in_every_form(tmp_path):
    write_report(EARLIER, tmp_path / "first")
    now = transfer(request(20), STRUCK, vllm="0.36.0")
    write_report(judge_against(now, tmp_path / "first/report.json"), tmp_path)
    report = load_report(tmp_path / "report.json")
    assert (report.verdict, report.findings[0].standing) == ("pass", "known")
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors"), suite.get("skipped")) == ("0", "0", "1")
    for name in ("junit.xml", "summary.md", "report.html"):
        assert "0 new, 1 known, 0 fixed" in (tmp_path / name).read_text()
    assert judged(now, report)[0] == "pass"


@pytest.mark.parametrize(
    ("requests", "words"),
    [
        ([request(transfer=compared(("ssm", 0, 0), ("v", 0, 0)))], "reaches v of attention"),
        ([request(transfer=compared(("ssm", 0, 0), ("ssm", 2, 0)))], "of mamba on rank 1"),
        ([STRUCK, request(transfer=compared(("ssm", 1, 0)))], "head 1 of ssm"),
        ([request(transfer=compared(("ssm", 0)))], "positions in ssm"),
        ([request(transfer=BUG, recompute=compared(("k", 0, 0)))], "(recompute)"),
        ([STRUCK, request(20, transfer=BUG)], "spared, of 20 tokens"),
    ],
)
def test_an_error_that_has_grown_is_new(requests, words):
    report = judge_against(transfer(*requests), EARLIER)
    assert (report.verdict, report.findings[0].standing) == ("fail", "new")
    assert words in report.findings[0].details[0]


def test_an_error_that_strikes_more_often_is_new():
    rare = transfer(STRUCK, *[CLEAN] * 39)
    assert judged(transfer(STRUCK, STRUCK, *[CLEAN] * 38), rare)[0] == "pass"
    assert judged(transfer(*[STRUCK] * 20, *[CLEAN] * 20), rare)[0] == "fail"


def test_another_code_is_new_and_leads():
    report = transfer(STRUCK, request(20, continuation=BUG))
    expected = [("new", "continuation-mismatch"), ("known", "transfer-mismatch")]
    assert judged(report) == ("fail", expected)


def test_a_check_that_newly_fails_behind_a_known_error_fails():
    verdict, findings = judged(transfer(request(transfer=BUG, load_failure="HTTP 500")))
    assert (verdict, findings[0]) == ("fail", ("new", "check-newly-fails"))


def test_nothing_excuses_a_gap():
    gap = Finding(code="engine-error", severity="warning", message="D died.")
    for report in (transfer(STRUCK, gaps=[gap]), transfer(CLEAN, gaps=[gap])):
        assert judged(report, report)[0] == "inconclusive"


@pytest.mark.parametrize(
    "report",
    [
        transfer(STRUCK, evidence={"until_fail": True}),
        transfer(request(first_query=0, transfer=None, recompute=None, continuation=None)),
        sweep(row("a", "fail", 0.6, ending="stopped")),
    ],
)
def test_a_known_error_that_kept_the_run_from_checking_is_no_pass(report):
    verdict, findings = judged(report, report)
    assert (verdict, findings[0]) == ("inconclusive", (None, "hidden-by-known"))


def test_a_planted_fault_excuses_no_real_one():
    planted = transfer(STRUCK, planted="tp-reshard")
    assert judged(transfer(STRUCK), planted)[0] == "fail"
    assert judged(planted, planted)[0] == "pass"


def test_an_error_is_fixed_only_if_it_would_have_shown():
    assert gone(transfer(CLEAN)) == (1, 0)
    assert gone(transfer(request(20))) == (0, 1)
    assert gone(transfer(CLEAN), transfer(STRUCK, *[CLEAN] * 9)) == (0, 1)
    assert gone(scan(), scan(WINDOW)) == (1, 0)
    dropped = sweep(row("a", "fail", 0.6), row("b"))
    assert gone(sweep(row("a")), dropped) == (1, 0)
    assert gone(sweep(row("a", "unconfirmed")), dropped) == (0, 1)
    assert gone(sweep(row("b")), dropped) == (0, 1)


def test_a_scan_is_known_by_its_groups_and_not_by_request_or_column():
    assert judged(scan(WINDOW, column=3, name="other"), scan(WINDOW))[0] == "pass"
    assert judged(scan(WINDOW, FULL), scan(WINDOW))[0] == "fail"
    assert judged(scan(WINDOW, FULL), scan(FULL))[0] == "fail"


def test_a_selftest_is_known_by_its_fault():
    one, other = selftest("transfer-bypassed"), selftest("success-wrong-bytes")
    assert (judged(one, one)[0], judged(other, one)[0]) == ("pass", "fail")


def test_a_sweep_is_known_by_row_task_and_size_of_drop(tmp_path):
    earlier = sweep(row("a", "fail", 0.70), row("b"))
    assert judged(sweep(row("a", "fail", 0.69)), earlier)[0] == "pass"
    assert judged(sweep(row("a", "fail", 0.60)), earlier)[0] == "fail"
    assert judged(sweep(row("a", "fail", 0.70), task="other"), earlier)[0] == "fail"
    both = sweep(row("a", "fail", 0.70), row("b", "fail", 0.70))
    write_report(judge_against(both, earlier), tmp_path)
    red = ElementTree.parse(tmp_path / "junit.xml").findall(".//failure/..")
    assert [case.get("name") for case in red] == ["verdict", "b: accuracy"]


@pytest.mark.parametrize(
    ("report", "words"),
    [
        (transfer(STRUCK, model="toy:gemma3"), "Its model: toy:granite"),
        (transfer(STRUCK, connector="bundled"), "connector"),
        (transfer(STRUCK, device="cuda"), "device"),
        (transfer(STRUCK, prefill={"tp": 2, "flags": []}), "prefill TP"),
        (transfer(STRUCK, decode={"tp": 2, "flags": []}), "decode flags"),
        (scan(), "not of scan-tables"),
    ],
)
def test_a_report_of_something_else_is_refused(report, words):
    with pytest.raises(UsageError, match=words):
        judge_against(report, EARLIER)


def test_the_order_of_flags_is_no_other_set_up():
    decode = {"tp": 2, "flags": ["--enforce-eager", "--block-size=32"]}
    assert judged(transfer(STRUCK, decode=decode))[0] == "pass"


@pytest.fixture
def diff(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_capture(tmp_path / "good", healthy())
    for name, heads in (("bad", 1), ("worse", 2)):
        save_capture(tmp_path / name, damaged(lambda truth, n=heads: truth["ssm"][:n].neg_()))
    assert main(["diff", "good", "bad", "--out", "first"]) == 1
    return lambda b, against, out="out": main(
        ["diff", "good", b, "--against", against, "--out", out]
    )


def test_the_command_exits_by_what_is_new(diff, capsys):
    for capture, code, words in (
        ("bad", 0, "known error state-differs"),
        ("worse", 1, "new error state-differs"),
        ("good", 0, "fixed state-differs"),
    ):
        assert diff(capture, "first/report.json") == code
        assert words in capsys.readouterr().out


def test_a_run_may_not_replace_its_own_reference(diff, tmp_path):
    before = (tmp_path / "first/report.json").read_text()
    assert diff("worse", "first/report.json", "./first/../first") == 2
    assert (tmp_path / "first/report.json.earlier-1").read_text() == before
    verdicts = [diff(b, "first/report.json.earlier-1", "first") for b in ("worse", "worse", "bad")]
    assert verdicts == [1, 1, 0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_windows_saved_reads_the_same(diff, tmp_path, encoding):
    text = (tmp_path / "first/report.json").read_text().replace("\n", "\r\n")
    (tmp_path / "saved").write_bytes(text.encode(encoding))
    assert (diff("bad", "saved"), diff("worse", "saved")) == (0, 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda stored: "", "is empty"),
        (lambda stored: json.dumps(stored)[:-9], "cut off"),
        (lambda stored: '{\n"schema": 1,\n}', "at line 3"),
        (lambda stored: json.dumps(stored | {"verdict": "pass"}), "do not give its verdict"),
        (lambda stored: json.dumps(stored).replace('"rank": 0', '"rank": "x"'), "damaged"),
    ],
)
def test_a_damaged_report_is_bad_usage(diff, tmp_path, capsys, change, words):
    stored = json.loads((tmp_path / "first/report.json").read_text())
    (tmp_path / "saved").write_text(change(stored))
    assert diff("bad", "saved") == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("command", ["verify-transfer", "scan-tables", "layout", "selftest"])
def test_every_check_refuses_before_it_starts_an_engine(tmp_path, capsys, command):
    write_report(sweep(row("a")), tmp_path)
    arguments = ["--against", str(tmp_path / "report.json"), "--out", str(tmp_path / "out")]
    assert main([command, "--device", "cpu", *arguments]) == 2
    assert f"is a report of sweep, not of {command}" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def on_routes(*requests):
    """Each decode engine gets its own list of requests."""
    names = ["decode", "decode-2"][: len(requests)]
    seen = {name: {"tp": 1, "flags": []} for name in ("prefill", *names)}
    reports = (transfer(*each, engines=seen) for each in requests)
    return join_routes({Route("prefill", n): r for n, r in zip(names, reports, strict=True)})


def test_a_fault_on_one_route_excuses_none_on_another():
    earlier = on_routes([STRUCK], [CLEAN])
    assert judged(earlier, earlier)[0] == "pass"
    assert judged(on_routes([CLEAN], [STRUCK]), earlier)[0] == "fail"
    verdict, findings = judged(on_routes([STRUCK], [STRUCK]), earlier)
    assert (verdict, [standing for standing, _ in findings]) == ("fail", ["new", "known"])
    assert gone(on_routes([request(20)], [CLEAN]), earlier) == (0, 1)
    with pytest.raises(UsageError, match="Its engines"):
        judge_against(on_routes([STRUCK]), earlier)


def test_a_healthy_route_hides_nothing_of_a_known_bad_one():
    bypassed = request(first_query=0, transfer=None, recompute=None, continuation=None)
    unproved = on_routes([bypassed], [CLEAN])
    assert judged(unproved, unproved)[1][0] == (None, "hidden-by-known")
    worse = on_routes([request(transfer=BUG, load_failure="HTTP 500")], [CLEAN])
    assert judged(worse, on_routes([STRUCK], [CLEAN]))[1][0] == ("new", "check-newly-fails")


def test_a_fault_on_one_replica_excuses_none_on_another():
    def struck(replica):
        return transfer(
            *(request(transfer=BUG if n == replica else SAME, replicas=(0, n)) for n in (0, 1))
        )

    assert (judged(struck(0), struck(0))[0], judged(struck(1), struck(0))[0]) == ("pass", "fail")


def test_an_error_that_states_no_reach_is_known_only_in_the_same_words():
    def soak(wrong):
        error = Finding(code="wrong-answer", severity="error", message=f"{wrong} were wrong.")
        return replace(EARLIER, command="soak", findings=[error], checks=[])

    assert (judged(soak(1), soak(1))[0], judged(soak(900), soak(1))[0]) == ("pass", "fail")
