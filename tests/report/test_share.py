"""share.md holds what a maintainer needs, and nothing that came from a user."""

import json
import re
import shlex

import msgspec
import pytest

from hybridkv_checks import Finding, Report
from hybridkv_checks.report.writers.share import share
from hybridkv_cli.main import main
from tests.fuzz.damage import places
from tests.report.samples import compared, one_of_each, request, transfer

BUG = compared(("ssm", 2, 0))
STRUCK = request(65, transfer=BUG)
CANARY = "canary"


def commands(text):
    return [
        shlex.split(block.replace("\\\n", "")) for block in re.findall("(?s)```sh\n(.*?)```", text)
    ]


def command(report):
    (words,) = commands(share(report))
    return " ".join(words[1:])


def with_canaries(value):
    """In place of every string and beside every key, but for hybridkv's own codes."""
    if isinstance(value, dict):
        own = ("command", "code", "verdict", "severity", "status")
        planted = {k: v if k in own else with_canaries(v) for k, v in value.items()}
        return planted | {CANARY: CANARY}
    if isinstance(value, list):
        return [with_canaries(item) for item in value]
    return CANARY if isinstance(value, str) else value


def test_no_string_of_any_report_gets_in():
    for name, report in one_of_each().items():
        stored = json.loads(report.to_json())
        assert CANARY not in share(msgspec.convert(with_canaries(stored), Report)), name
        # Nor where a number was due.
        for *parents, key in reversed(list(places(stored))):
            node = stored
            for parent in parents:
                node = node[parent]
            if parents and type(node[key]) in (int, float):
                node[key] = CANARY
        assert CANARY not in share(msgspec.convert(stored, Report)), name


def test_no_value_of_the_state_and_no_token_id_gets_in():
    report = transfer(STRUCK)
    ids = [70707, 80808, 90909]
    report.findings[0].where |= {"largest_error": 0.70707, "tokens": ids, "token_ids": ids}
    assert "707" not in share(report)


@pytest.mark.parametrize(
    "words",
    [
        "--api-key canary --hf-token=canary --canary --canary-x 1 -canary",
        "--dtype canary --block-size canary --enforce-eager canary --revision canary",
        "--chat-template canary --host canary --spec-model /home/canary --masked-token-ids 70707",
        '--kv-transfer-config {"kv_ip":"canary","kv_connector":"canary","canary":1}',
        "--kv-transfer-config.kv_connector_extra_config.canary 70707 --hf-overrides canary",
        '--speculative-config {"model":"./canary","method":"canary"}',
        "canary --seed 1",
    ],
)
def test_a_flag_gets_in_only_by_its_rule(words):
    text = share(transfer(STRUCK, decode={"tp": 1, "flags": words.split()}))
    assert not re.search("canary|70707", text)
    assert "Left out" in text


@pytest.mark.parametrize(
    ("model", "shown"),
    [
        ("ibm-granite/granite-4.0-h-tiny", "ibm-granite/granite-4.0-h-tiny"),
        (f"/home/canary/hub/models--a--b-c/snapshots/{'0' * 40}", "a/b-c"),
        *(
            (name, "MODEL")
            for name in ("/home/canary", "~/canary", "canary", "s3://canary/a", "canary.org/a")
        ),
        ("canary/here", "MODEL"),
    ],
)
def test_only_a_toy_or_a_hub_name_is_shown(tmp_path, monkeypatch, model, shown):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "canary/here").mkdir(parents=True)
    report = transfer(STRUCK, model=model, vllm="0.36.0.dev3+g0123abc.canary")
    assert command(report).split()[1] == shown
    assert CANARY not in share(report) and "`0.36.0.dev3+g0123abc`" in share(report)


def test_the_reproducer_plans_the_same_pair(capsys):
    config = '{"kv_connector_extra_config": {"kv_lease_duration": 5}}'
    both = ["--dtype", "bfloat16", "--kv-transfer-config", config]
    report = transfer(
        STRUCK,
        request(20),
        evidence={"seed": 7, "concurrency": 4},
        prefill={"tp": 1, "flags": both},
        decode={"tp": 2, "flags": [*both, "--block-size", "32", "--no-async-scheduling"]},
    )
    text = share(report)
    assert "`mamba`, `ssm`, rank 1, head 2" in text and "Left out" not in text
    assert "--lengths 65 --seed 7 --concurrency 4 --decode-args" in command(report)
    ((_, name, *words),) = commands(text)
    assert main([name, "--dry-run", "--json", *words]) == 0
    prefill, decode = (" ".join(c["argv"]) for c in json.loads(capsys.readouterr().out)["commands"])
    for flag in ("--dtype bfloat16", "NixlConnector", '"kv_lease_duration": 5'):
        assert flag in prefill and flag in decode
    for flag in ("--tensor-parallel-size 2", "--block-size 32", "--no-async-scheduling"):
        assert flag in decode and flag not in prefill


@pytest.mark.parametrize("name", ["scan-tables", "layout", "sweep"])
def test_each_commands_reproducer_is_accepted(name):
    report = one_of_each()[name]
    report.environment |= transfer().environment
    ((_, given, *words),) = commands(share(report))
    assert (given, main([name, "--dry-run", *words])) == (name, 0)


def test_a_fault_that_comes_and_goes_is_tried_again():
    report = transfer(STRUCK, *[request(65)] * 9)
    assert "--lengths 65 --seed 0 --until-fail --requests 30" in command(report)


def test_a_fault_after_a_prefix_hit_gets_the_prompts_that_hit():
    assert "--lengths" not in command(transfer(request(65, transfer=BUG, local_hit=32)))


def test_a_bad_route_among_attached_engines_is_reproduced_as_one_pair():
    seen = {"tp": 1, "flags": ["--no-enable-prefix-caching"], "url": "http://canary"}
    engines = {"prefill": seen, "decode": seen, "decode-2": seen | {"tp": 4}, CANARY: seen}
    report = transfer(
        STRUCK,
        attached=True,
        urls={"decode": "http://canary:8000"},
        engines=engines,
        connector="LMCacheConnectorV1",
        planted="tp-reshard@decode-2",
    )
    report.findings[0].where["route"] = ["prefill", "decode-2"]
    report.findings.append(Finding(code="engine-error", severity="warning", message=CANARY))
    assert command(report) == (
        "verify-transfer toy:granite --decode-tp 4 --device cpu --plant tp-reshard@decode "
        "--lengths 65 --seed 0 -- --no-enable-prefix-caching "
        '--kv-transfer-config {"kv_connector": "LMCacheConnectorV1"}'
    )
    assert CANARY not in share(report) and "route: prefill to decode-2" in share(report)


@pytest.mark.parametrize(
    ("model", "device"), [("./ours/canary", "cuda"), ("ours/canary", "unknown")]
)
def test_a_folder_on_another_host_is_not_taken_for_a_hub_name(model, device):
    assert "canary" not in share(
        transfer(STRUCK, attached=True, toy=False, model=model, device=device)
    )
    assert "org/m" in share(
        transfer(STRUCK, attached=True, toy=False, model="org/m", device="cuda")
    )


ONE = {"tp": 1, "flags": []}
REAL = {"model": "org/m", "connector": "nixl", "prefill": ONE, "decode": ONE | {"tp": 2}}


def bare(name, **environment):
    return Report(command=name, verdict="pass", summary="", environment=environment, evidence={})


def test_a_layout_of_running_engines_is_reproduced_from_what_they_say():
    running = {"source": "running", "model": "ours/canary"}
    assert "canary" not in share(bare("layout", **running))
    found = command(bare("layout", **running, set_up=REAL))
    assert found == "layout org/m --connector nixl --decode-tp 2"


def test_a_sweep_of_running_engines_shows_no_served_name():
    row = {"model": "ours/canary", "prefill": ONE | {"tp": 0}, "decode": ONE | {"tp": 0}}
    report = bare("sweep", attached=True, device="cuda", rows={"attached": row}, **REAL)
    assert command(report) == "sweep --model org/m --connector nixl --device cuda"
    assert "canary" not in share(report)


def test_the_reproducer_keeps_push_mode_and_the_drafter():
    extra = {"kv_connector_extra_config": {"transfer_mode": "push"}}
    flags = ["--kv-transfer-config", json.dumps({"kv_connector": "HybridKVConnector"} | extra)]
    engine = {"tp": 1, "flags": [*flags, "--speculative-config", '{"method": "eagle"}']}
    drafters = {"prefill": "org/eagle", "decode": "./canary"}
    report = transfer(STRUCK, prefill=engine, decode=engine, engines={}, draft_models=drafters)
    assert '"transfer_mode": "push"' in command(report)
    assert '{"method": "eagle", "model": "org/eagle"}' in command(report)
    assert "canary" not in share(report)


def test_it_fits_an_issue():
    report = transfer(STRUCK)
    layers = [f"model.{n}.{n}.attn" for n in range(900)]
    report.findings[0].where["affected"] = [{"rank": 0, "part": "k", "layers": layers}]
    report.findings *= 50
    assert 20_000 < len(share(report)) < 65_536
