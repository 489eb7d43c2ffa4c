"""Real pairs behind vllm-router, which changes the requests' ids."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridkv.client.engine import EngineClient
from hybridkv.client.probe import ProbeClient
from hybridkv.client.sample_probe import SampleProbe
from hybridkv.compat.known_bugs import KNOWN_BUGS
from hybridkv.compat.releases import installed_vllm
from hybridkv.errors import EngineError
from hybridkv.faults import FaultSwitch
from hybridkv.launch import PairConfig, attach, launch_pair, plan_pair
from hybridkv.probe.capture.messages import GetValues
from hybridkv.probe.samples.calls import Poll
from hybridkv.probe.settings import PORT_VARIABLE
from hybridkv_checks.report.files import write_report
from tests.connector.engines import Engines, client
from tests.connector.waiting import until
from tests.live.traffic import prompt_of, send, watched
from tests.probe.test_embedded import free_ports
from tests.transfer.support import outcome, probed_pair

pytestmark = pytest.mark.slow


def mixed(seed):
    """Chunked prompts, repeats, shared prefixes, and those that need no transfer."""
    long = prompt_of(300, seed)
    prompts = [long, *(prompt_of(n, seed) for n in (1, 2, 17, 64, 65, 129)), long, long[:200]]
    extras = [{"n": 2, "temperature": 1}, {"prompt_logprobs": 1}]
    return [{"prompt": prompt} for prompt in prompts] + [
        {"prompt": prompt_of(30 + at, seed), **extra} for at, extra in enumerate(extras)
    ]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("live"), free_ports(2)
    envs = ({PORT_VARIABLE: str(port)} for port in ports)
    config = PairConfig(device="cpu", probe=True, prefill_env=next(envs), decode_env=next(envs))
    switch = FaultSwitch(folder / "switch")
    with launch_pair(plan_pair(switch.wire(config)), folder) as pair:
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        yield pair, switch, attach(*urls, probe_token=pair.probe_token)
    for log in folder.rglob("*.log"):
        assert pair.probe_token not in log.read_text(errors="replace")


def test_a_healthy_pair_passes_by_its_own_ports_with_the_same_answers(rig):
    pair, _, by_own_ports = rig
    body = {"prompt": prompt_of(150, 0), "logprobs": 1}
    unwatched = send(pair, [body | {"cache_salt": "a"}])
    with watched(by_own_ports) as watch:
        assert send(pair, [body | {"cache_salt": "b"}]) == unwatched
        send(pair, mixed(1))
    assert outcome(watch.report) == ("pass", []), watch.report.to_json()
    assert watch.report.evidence["requests"] >= 10
    assert {check.name: check.status for check in watch.report.checks}["kept"] == "pass"


def test_one_bad_transfer_and_one_bypass_are_caught(rig, tmp_path):
    pair, switch, _ = rig
    with watched(pair) as watch:
        for seed, fault in enumerate([None, "success-wrong-bytes", "transfer-bypassed", None]):
            switch.plant(fault)
            send(pair, [{"prompt": prompt_of(70, seed)}])
    findings = {finding.code: finding for finding in watch.report.findings}
    assert (watch.report.verdict, *sorted(findings)) == (
        "fail",
        "transfer-bypassed",
        "transfer-mismatch",
    )
    assert watch.report.evidence["by_route"] == {"prefill to decode": {"pass": 2, "fail": 2}}
    (flipped,) = findings["transfer-mismatch"].where["affected"]
    assert len(flipped["layers"]) == 1
    write_report(watch.report, tmp_path)
    assert "could not be drawn" not in (tmp_path / "report.html").read_text()


def test_an_idle_engine_drops_what_a_dead_client_sampled_and_samples_no_more(rig):
    pair, *_ = rig
    engine = EngineClient(pair, "prefill")
    order = Poll(key="dead", role="prefill", share=1, memory_budget=1 << 24, lease_seconds=4)
    sampler = SampleProbe(engine, pair.probe_token, order)
    sampler.poll()
    send(pair, [{"prompt": prompt_of(9, 0)}])
    ((sample,),) = (news.samples for news in sampler.poll())

    probe, deadline = ProbeClient(engine, pair.probe_token), time.monotonic() + 60
    while True:
        with pytest.raises(EngineError, match=r"does not leave|holds no") as refusal:
            probe.call(GetValues(0, sample.id, "prefilled", {0: [0]}), list[bytes])
        if "holds no" in refusal.value.message:
            break
        assert time.monotonic() < deadline
        time.sleep(0.2)
    send(pair, [{"prompt": prompt_of(9, 1)}])
    assert sampler.poll()[0].samples == []
    sampler.stop()


def test_a_load_that_ended_is_not_reported_as_pending(rig):
    pair, *_ = rig
    order = Poll(key="loads", role="decode", share=1, memory_budget=1 << 24, lease_seconds=30)
    sampler = SampleProbe(EngineClient(pair, "decode"), pair.probe_token, order)
    sampler.poll()
    send(pair, [{"prompt": prompt_of(40, 7)}])
    (news,) = sampler.poll()
    sampler.stop()
    (sample,) = news.samples
    assert news.ranks[0].traces[sample.id].load and sample.links_are_exact and sample.source
    assert (sample.stand, sample.loading_seconds) == ("ready", 0)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("model", "connector", "fields"),
    [
        ("toy:gemma3", "bundled", {"prefills": 2, "decode_tp": 2}),
        ("toy:nemotron-h", "bundled-push", {"decode_args": ("--data-parallel-size", "2")}),
        ("toy:qwen3", "nixl", {}),
        ("toy:nemotron-h", "nixl-push", {}),
    ],
)
def test_other_healthy_deployments_pass(model, connector, fields):
    with probed_pair(model, connector, router=True, **fields) as pair, watched(pair) as watch:
        # vLLM's own connectors cannot serve every one of the extras.
        for seed in range(3):
            send(pair, mixed(seed)[: None if connector.startswith("bundled") else -2])
    if connector == "nixl-push" and KNOWN_BUGS["nixl-push-router"].may_be_in(installed_vllm()):
        # Behind vllm-router nothing moves on this release, and the watch must say so.
        assert outcome(watch.report) == ("fail", ["transfer-bypassed"]), watch.report.to_json()
        return
    assert outcome(watch.report) == ("pass", []), watch.report.to_json()
    routes = 2 if fields.keys() & {"prefills", "decode_args"} else 1
    assert len(watch.report.evidence["by_route"]) == routes


@pytest.mark.matrix
def test_a_push_whose_prefill_is_aborted_first_raises_no_alarm():
    chunked = {"prefill_args": ("--max-num-batched-tokens", "16")}
    with (
        probed_pair("toy:nemotron-h", "bundled-push", router=True, **chunked) as pair,
        client() as http,
        ThreadPoolExecutor(1) as pool,
    ):
        engines = Engines(pair, http, None)
        engines.request_ids["both"] = "one-id"
        invitation = engines.prefill(prompt_of(70, 0)) | {"remote_request_id": "cmpl-one-id"}
        send(pair, [{"prompt": prompt_of(70, 1)}])
        with watched(pair) as watch:
            long, params = prompt_of(1000, 0), {"do_remote_decode": True}
            with engines.abandoned(engines.p, long, "both", kv_transfer_params=params):
                answer = pool.submit(engines.decode, long, invitation, "both")
                until(lambda: engines.metric(engines.d, "kv_cache_usage_perc"))
            assert answer.result().status_code == 500
            send(pair, [{"prompt": prompt_of(length, 2)} for length in (40, 100)])
    assert outcome(watch.report) == ("pass", ["samples-not-compared"]), watch.report.to_json()
    assert "cut short" in watch.report.findings[0].text()
