"""Two prefill and two decode engines behind vllm-router, checked from outside as a user's are."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import pytest

from hybridkv.client.engine import EngineClient
from hybridkv.client.table_probe import TableProbe
from hybridkv.errors import EngineError
from hybridkv.faults import FaultSwitch
from hybridkv.launch import PairConfig, attach, launch_pair, plan_pair
from hybridkv.roles import role_of
from hybridkv_checks import (
    SweepOptions,
    Workload,
    load_report,
    read_layout,
    run_doctor,
    run_sweep,
    scan_tables,
    verify_transfer,
)
from hybridkv_cli.main import main
from tests.host.forking import opt_in
from tests.sweep.sums import write_sums
from tests.transfer.support import outcome

pytestmark = pytest.mark.slow

FEW = Workload(lengths=[70, 150])
TP_2 = ("--tensor-parallel-size", "2")


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    config = PairConfig(
        prefills=2,
        decodes=2,
        # With no probe, one decode engine is judged by its counters and the other by its replies.
        engine_args={"prefill-2": TP_2, "decode-2": (*TP_2, "--enable-prompt-tokens-details")},
        # Small enough to be reused, which a guest cannot bring about.
        vllm_args=("--num-gpu-blocks-override", "72"),
        device="cpu",
        probe=True,
    )
    switch = FaultSwitch(folder / "switch")
    with launch_pair(plan_pair(switch.wire(config)), folder) as pair:
        yield pair, switch


@pytest.fixture
def fleet(launched):
    return launched[0]


@pytest.fixture
def plant(launched):
    yield launched[1].plant
    launched[1].plant(None)


def urls(fleet, role):
    return [fleet.endpoints[name].url for name in fleet.names(role)]


def all_of(fleet, **options):
    sides = urls(fleet, "prefill"), urls(fleet, "decode")
    return attach(*sides, probe_token=fleet.probe_token, **{"router": fleet.router_url} | options)


def first_of(fleet, **options):
    return attach(fleet.prefill_url, fleet.decode_url, probe_token=fleet.probe_token, **options)


@contextmanager
def other_traffic(fleet):
    """Somebody who keeps asking D the same few things, and must keep getting the same answers."""
    rng, stop, answers = random.Random(0), threading.Event(), {}
    prompts = [tuple(rng.choices(range(30, 200), k=length)) for length in (70, 100, 140)]

    def ask():
        with closing(EngineClient(fleet, "decode")) as decode:
            while not stop.is_set():
                prompt = rng.choice(prompts)
                answers.setdefault(prompt, []).append(decode.complete(prompt, 12))

    asker = threading.Thread(target=ask)
    asker.start()
    try:
        yield
    finally:
        assert asker.is_alive()
        stop.set()
        asker.join()
    assert sum(map(len, answers.values())) > len(prompts)
    assert all(len({tuple(one.token_ids) for one in seen}) == 1 for seen in answers.values())


def test_the_command_covers_every_route_and_the_router(fleet, tmp_path, capsys):
    (tmp_path / "token").write_text(fleet.probe_token)
    words = [w for e in fleet.endpoints.values() for w in (f"--{e.role}", e.url)]
    words += ["--token-file", str(tmp_path / "token"), "--out", str(tmp_path), "--json"]
    code = main(["verify-transfer", *words, "--lengths", "1,70,150"])
    report = json.loads(said := capsys.readouterr().out)
    assert code == 0, report["findings"]
    routes = report["evidence"]["routes"]
    assert len({(r["prefill"], r["decode"]) for r in routes if not r["via_router"]}) == 4
    assert sum(r["requests_moved"] for r in routes if r["via_router"]) == 2
    assert all(route["bytes_compared"] for route in routes)
    assert [engine["tp"] for engine in report["environment"]["engines"].values()] == [1, 2, 1, 2]
    assert fleet.probe_token not in said


def test_the_one_bad_route_is_named(fleet, plant):
    plant("tp-reshard")
    report = verify_transfer(fleet, FEW)
    assert outcome(report) == ("fail", ["transfer-mismatch"])
    assert report.summary.startswith("1 of 4 routes fails. On prefill to decode-2:")


@pytest.mark.matrix
def test_with_no_api_port_state_is_compared_through_the_router(fleet, plant):
    engines = all_of(fleet)
    engines.behind_front_end = engines.names()
    workload = Workload(lengths=[70], requests=12, concurrency=4)
    report = verify_transfer(engines, workload)
    codes = {finding.code for finding in report.findings}
    tried = [route for route in report.evidence["routes"] if route["bytes_compared"]]
    assert report.evidence["requests_moved"] == 48
    # The router chooses, and a route that it never chose must not count as checked.
    expected = ("pass", set()) if len(tried) == 4 else ("inconclusive", {"route-not-tried"})
    assert (report.verdict, codes - {"references-not-run"}) == expected
    # --requests ends it before the first long prompt, and the short ones do not stand in for that.
    report = verify_transfer(engines, Workload(lengths=[*range(2, 26), 500], requests=6))
    assert {route["verdict"] for route in report.evidence["routes"]} == {"inconclusive"}
    plant("success-wrong-bytes")
    report = verify_transfer(engines, Workload(lengths=[70], requests=2, until_fail=True))
    assert (report.verdict, report.findings[0].code) == ("fail", "transfer-mismatch")


def test_a_router_with_engines_that_were_not_given_is_no_pass(fleet):
    engines = first_of(fleet, router=fleet.router_url)
    report = verify_transfer(engines, Workload(lengths=[70], requests=16, concurrency=8))
    assert outcome(report) == ("inconclusive", ["transfer-not-seen"])


@pytest.mark.parametrize("second_try", ["prefill", "prefill-2"])
def test_a_request_that_was_tried_twice_vouches_for_no_route(fleet, second_try):
    from hybridkv_checks.compare.audit import TransferAudit

    with ExitStack() as stack:
        audit = stack.enter_context(closing(TransferAudit(fleet, 1 << 30)))
        first, second, decode = (
            stack.enter_context(closing(EngineClient(fleet, name)))
            for name in ("prefill", second_try, "decode")
        )
        audited = audit.watch(capture=True)
        fields = {"cache_salt": audited.tag, **audited.fields}
        first.complete([50] * 70, **fields)
        decode.complete([50] * 70, kv_transfer_params=second.prefill([50] * 70, **fields), **fields)
        assert audit.examine(audited, 1, "retried") is None


@pytest.mark.matrix
def test_checks_pass_beside_other_traffic_and_leave_it_alone(fleet):
    with other_traffic(fleet):
        verified = verify_transfer(first_of(fleet), FEW)
        scanned = scan_tables(first_of(fleet), requests=24)
    # A launched scan would have shrunk the pool, and left nothing of the cache.
    assert [engine["pool_blocks"] > 48 for engine in scanned.evidence["engines"].values()] == [
        True
    ] * 2
    assert outcome(verified) == ("pass", [])
    assert outcome(scanned) == ("pass", ["scanned-as-guest"]), scanned.findings


def test_a_guest_scan_is_not_taken_over(fleet):
    with closing(EngineClient(fleet, "decode")) as decode:
        first, second = (TableProbe(decode, fleet.probe_token) for _ in range(2))
        first.start(None, poison=False, guest_mark="first")
        with pytest.raises(EngineError, match="another scan is under way"):
            second.start(None, poison=False, guest_mark="second")
        with pytest.raises(EngineError, match="another has taken its place"):
            second.stop()
        assert first.stop()


def test_the_command_watches_traffic_through_the_router(fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRIDKV_PROBE_TOKEN", fleet.probe_token)
    words = [w for name in fleet.names() for w in (f"--{role_of(name)}", fleet.endpoints[name].url)]
    words += ["--watch", "--sample", "1", "--requests", "16", "--out", str(tmp_path)]
    rng = random.Random(0)
    with ThreadPoolExecutor(1) as pool, closing(EngineClient(fleet, "router")) as router:
        watching = pool.submit(main, ["verify-transfer", *words, "--duration", "2m"])
        while not watching.done():
            router.complete(rng.choices(range(30, 200), k=70))
    report = load_report(tmp_path / "report.json")
    # The router may have left an engine out, which is no pass, but nothing else may be amiss.
    assert {f.code for f in report.findings if f.gap or f.severity == "error"} <= {
        "replica-not-tried"
    }
    assert report.evidence["requests"] >= 16
    assert report.evidence["bytes_compared"] > 0


def test_the_end_of_a_scan_leaves_the_prefix_cache_as_it_was(fleet):
    from hybridkv_checks.compare.counters import Counters

    with closing(EngineClient(fleet, "decode")) as decode:
        counters = Counters([decode])
        with pytest.MonkeyPatch.context() as patch:
            # In place of a workload that would evict it fairly.
            patch.setattr(
                "hybridkv_checks.tables.run.Scan._work", lambda *_: decode.complete([40] * 129)
            )
            scan_tables(first_of(fleet))
        before = counters.read()
        decode.complete([40] * 129)
        counters.judge_since(before, [129])
        assert counters.read().cached - before.cached == 128


def test_layout_judges_every_route(fleet):
    report = read_layout(all_of(fleet))
    assert [check.status for check in report.checks] == ["pass"] * 5


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (None, ("pass", [])),
        ("transfer-bypassed", ("fail", ["transfer-bypassed"])),
        ("state-step-count", ("fail", ["output-mismatch"])),
    ],
)
def test_http_alone_sees_what_it_can(fleet, plant, fault, expected):
    plant(fault)
    report = verify_transfer(first_of(fleet, http_only=True), FEW)
    assert outcome(report) == (expected[0], [*expected[1], "probe-absent"]), report.findings


def test_http_alone_also_goes_through_the_router(fleet):
    report = verify_transfer(all_of(fleet, http_only=True), Workload(lengths=[70]))
    assert outcome(report) == ("pass", ["probe-absent"] * len(report.findings)), report.findings
    assert [route["requests_moved"] for route in report.evidence["routes"]] == [1] * 5


@pytest.mark.parametrize(
    ("attaching", "fault", "expected"),
    [
        opt_in(lambda f: all_of(f, router=None), None, ("pass", [])),
        opt_in(all_of, None, ("inconclusive", ["route-not-tried"])),
        (first_of, "success-wrong-bytes", ("fail", ["transfer-mismatch", "row-stopped"])),
        (lambda f: first_of(f, http_only=True), None, ("pass", ["edge-not-tried", "probe-absent"])),
        (
            lambda f: first_of(f, http_only=True),
            "transfer-bypassed",
            ("fail", ["transfer-bypassed", "probe-absent"]),
        ),
    ],
    ids=["every route", "router", "wrong state", "no probe", "no probe, no transfer"],
)
def test_a_sweep_runs_on_them(fleet, plant, tmp_path, monkeypatch, attaching, fault, expected):
    if len(attaching(fleet).routes()) > 1 or fault:
        # The whole scenario on every route would take minutes.
        monkeypatch.setattr("hybridkv_checks.sweep.scenario.Workload", lambda allow: FEW)
    write_sums(tmp_path / "data")
    plant(fault)
    options = SweepOptions(data=tmp_path / "data", limit=4, shots=1, max_tokens=4, concurrency=2)
    if attaching is all_of:
        options = replace(options, state_samples=2)  # Too few for four routes.
    report = run_sweep(attaching(fleet), tmp_path / "sweep", options)
    assert outcome(report) == expected, report.findings
    row = report.evidence["rows"][0]
    assert row["scenario"]["requests"] > 0
    assert fault or (row["transfer"]["moved"] >= 4, row["accuracy"]["questions"]) == (True, 4)


def test_doctor_finds_nothing_wrong(fleet):
    """Last, since it leaves a lease on P."""
    sides = urls(fleet, "prefill"), urls(fleet, "decode")
    report = run_doctor(
        *sides, router=fleet.router_url, probe_token=fleet.probe_token, only=["engines"]
    )
    assert outcome(report) == ("pass", []), report.findings
