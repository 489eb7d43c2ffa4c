import msgspec
import pytest
from msgspec.structs import replace

from hybridkv.errors import UsageError
from hybridkv.probe.cache_plan.records import ConnectorInfo
from tests.layout.support import BUNDLED, NIXL, codes, made_up_plan, report_of


def pair_report(connector, prefill, decode, **both):
    both = {"connector": connector, **both}
    return report_of(made_up_plan(**both | prefill), made_up_plan(**both | decode))


def test_a_plain_layout_has_no_findings():
    report = report_of(made_up_plan())
    assert (report.verdict, codes(report)) == ("pass", [])
    assert {"block_size", "page_bytes", "padding_bytes", "layers"} < report.evidence["groups"][
        0
    ].keys()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"ssm": "float32"}, ["fp32-state-over-narrow-kv"]),
        ({"ssm": "float32", "kv": "fp8"}, ["fp32-state-over-narrow-kv"]),
        ({"ssm": "float32", "kv": "float32"}, []),
        ({"ssm": "float32", "overlays": ()}, []),
        ({"state_block": 4096}, ["block-sizes-differ"]),
        ({"groups": 1, "tp": 2}, []),
    ],
)
def test_hazards_of_one_engine_warn_once_and_pass(settings, expected):
    report = report_of(made_up_plan(**settings))
    assert (report.verdict, codes(report)) == ("pass", expected)
    assert all(finding.severity == "warning" for finding in report.findings)


def test_a_hazard_of_one_side_names_it():
    (finding,) = pair_report(BUNDLED, {}, {"state_block": 4096}).findings
    assert finding.message.startswith("On decode: ")


@pytest.mark.parametrize(("prefill", "decode"), [(1, 2), (2, 1), (2, 4)])
def test_a_lone_group_at_unequal_tp_is_a_hazard_that_nixl_falls_into(prefill, decode):
    sides = {"tp": prefill}, {"tp": decode}
    bundled, nixl = (pair_report(connector, *sides, groups=1) for connector in (BUNDLED, NIXL))
    assert (bundled.verdict, codes(bundled)) == ("pass", ["replicated-groups"])
    assert (nixl.verdict, codes(nixl)) == ("fail", ["transfer-unsafe", "replicated-groups"])
    fixed = pair_report(NIXL, *sides, groups=1, vllm="0.36.0")
    assert (fixed.verdict, codes(fixed)) == ("pass", ["replicated-groups"])
    assert codes(pair_report(NIXL, *sides, groups=4)) == []


def test_nixl_is_known_to_miss_a_windows_first_block():
    report = report_of(made_up_plan(family=None, window=64, block=16, connector=NIXL))
    assert (report.verdict, report.checks[-1].status) == ("fail", "fail")
    assert report.findings[-1].code == "window-edge-not-sent"
    assert report.findings[-1].where["tokens"] == 79
    assert codes(report_of(made_up_plan(family=None, window=64, block=16))) == []


@pytest.mark.parametrize(
    ("prefill", "decode", "reason"),
    [
        ({"block": 128}, {}, "multiple of P's"),
        ({"tp": 2}, {"block": 128}, "TP above D's"),
        ({"tp": 2, "kv_heads": 12}, {"tp": 3, "kv_heads": 12}, "Neither TP divides"),
        ({"kernel": 16}, {"kernel": 16, "block": 128}, "--no-enable-prefix-caching"),
        ({}, {"memory_order": "LBNHC"}, "memory order"),
        ({"memory_order": "LBNHC"}, {"memory_order": "LBNHC", "tp": 2}, "head-major"),
        ({}, {"backend": "FLASHINFER"}, "attention backend"),
        ({}, {"conv_order": "SD"}, "VLLM_SSM_CONV_STATE_LAYOUT"),
        ({"tp": 8, "family": None}, {"family": None}, "number of KV heads"),
    ],
)
def test_what_nixl_refuses_and_the_bundled_connector_takes(prefill, decode, reason):
    refused = pair_report(NIXL, prefill, decode, groups=24)
    assert (refused.verdict, codes(refused)) == ("inconclusive", ["transfer-impossible"])
    assert reason in refused.summary
    assert pair_report(BUNDLED, prefill, decode, groups=24).verdict == "pass"


@pytest.mark.parametrize(
    ("prefill", "decode", "outcomes"),
    [
        ({"tp": 2}, {"block": 128}, ("impossible", "possible")),
        ({"tp": 8, "family": None}, {"family": None}, ("impossible", "possible")),
        ({"family": "short conv"}, {"family": "short conv"}, ("impossible", "possible")),
        ({}, {"conv_order": "SD"}, ("impossible", "possible")),
        ({"memory_order": "LBNHC"}, {"memory_order": "LBNHC", "tp": 2}, ("impossible", "possible")),
        ({"tp": 4}, {"tp": 4, "memory_order": "LBNHC"}, ("impossible", "possible")),
        ({}, {"memory_order": "LBNHC"}, ("impossible", "impossible")),
        ({"block": 128}, {}, ("impossible", "impossible")),
        ({"draft_tokens": 1}, {"draft_tokens": 2}, ("unsafe", "impossible")),
    ],
)
def test_nixl_is_judged_by_the_rules_of_the_engines_release(prefill, decode, outcomes):
    reports = (pair_report(NIXL, prefill, decode, groups=24, vllm=v) for v in ("0.35.0", "0.36.0"))
    assert tuple(report.evidence["transfer"]["outcome"] for report in reports) == outcomes


def test_nixl_takes_a_larger_block_on_decode():
    transfer = pair_report(NIXL, {}, {"block": 128}).evidence["transfer"]
    assert transfer["outcome"] == "possible"
    assert any("blocks of 64 into D's blocks of 128" in line for line in transfer["how"])


@pytest.mark.parametrize("connector", [BUNDLED, NIXL, ConnectorInfo(name="Theirs")])
def test_no_connector_converts_state(connector):
    report = pair_report(connector, {}, {"ssm": "float16"})
    assert report.verdict == "inconclusive"
    assert "ssm is bfloat16 on P and float16 on D" in report.summary


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"must_match": {"revision": "b"}}, "revision is absent on P and b on D"),
        ({"refusal": "It does not support sleep mode"}, "sleep mode"),
        ({"name": "nixl"}, "do not speak"),
    ],
)
def test_the_bundled_connectors_own_refusals_are_passed_on(change, reason):
    report = pair_report(BUNDLED, {}, {"connector": msgspec.structs.replace(BUNDLED, **change)})
    assert report.verdict == "inconclusive"
    assert reason in report.summary


def test_a_draft_layer_moves_and_must_be_on_both_sides():
    drafting = {"draft_layers": ("layers.0.attn",)}
    how = pair_report(BUNDLED, drafting, drafting).evidence["transfer"]["how"]
    assert "The K/V of the draft model moves too: layers.0.attn." in how
    report = pair_report(BUNDLED, {}, drafting)
    assert report.verdict == "inconclusive" and "draft model's cache is absent" in report.summary


def test_fp8_with_one_scale_for_a_layer_moves_between_backends_without_its_scales():
    transfer = pair_report(BUNDLED, {}, {"backend": "FLASHINFER"}, kv="fp8").evidence["transfer"]
    assert transfer["outcome"] == "possible"
    assert any("scales do not move" in line for line in transfer["how"])


def test_an_unknown_connector_is_not_vouched_for():
    report = pair_report(ConnectorInfo(name="Theirs"), {}, {"tp": 2})
    assert report.evidence["transfer"]["outcome"] == "unknown"
    assert report.checks[-1].status == "not-checked"


PUSH = ConnectorInfo(name="NixlPushConnector", options=NIXL.options)
MOONCAKE = ConnectorInfo(name="MooncakeConnector")
VERDICTS = {"unknown": "pass", "impossible": "inconclusive", "unsafe": "fail"}
WINDOWS = {"family": None, "window": 64, "block": 16}


@pytest.mark.parametrize(
    ("connector", "both", "decode", "outcome"),
    [
        (PUSH, {}, {"tp": 2}, "unknown"),
        (PUSH, WINDOWS, {"tp": 2}, "unsafe"),
        (PUSH, {}, {"conv_order": "SD"}, "impossible"),
        (PUSH, {}, {"connector": NIXL}, "impossible"),
        (MOONCAKE, {}, {"tp": 2}, "unsafe"),
        (MOONCAKE, {"family": None}, {"tp": 2}, "unknown"),
        (ConnectorInfo(name=MOONCAKE.name, options={"module": "mine"}), {}, {"tp": 2}, "unknown"),
        (MOONCAKE, WINDOWS, {"tp": 2}, "unsafe"),
        (MOONCAKE, {}, {"connector": BUNDLED}, "impossible"),
    ],
)
def test_known_faults_of_vllms_other_connectors_withhold_the_pass(connector, both, decode, outcome):
    report = pair_report(connector, {}, decode, **both)
    assert report.evidence["transfer"]["outcome"] == outcome
    assert report.verdict == VERDICTS[outcome]


def nixl_push(must_match=None, **options):
    return ConnectorInfo(
        name=PUSH.name, options=NIXL.options | options, must_match=must_match or {}
    )


@pytest.mark.parametrize(
    ("prefill", "decode", "reason"),
    [
        ({}, {"block": 128}, "64 on P and 128 tokens in kernel blocks of 128 on D"),
        ({}, {"kernel": 16}, "Blocks must be equal"),
        ({"tp": 2}, {"tp": 3}, "Neither TP divides"),
        ({"family": None}, {"family": None, "tp": 8}, "D's TP exceeds"),
        (
            {"family": None, "connector": nixl_push(host_buffer=True)},
            {"family": None, "tp": 8},
            "D's TP exceeds",
        ),
        ({}, {"memory_order": "LBNHC"}, "The memory order is"),
        (
            {"connector": nixl_push(enable_permute_local_kv=True)},
            {"memory_order": "LBNHC"},
            "The memory order is",
        ),
        ({"memory_order": "LBNHC"}, {"memory_order": "LBNHC", "tp": 2}, "head-major"),
        ({}, {"connector": nixl_push({"model": "other"})}, "model is absent on P"),
        ({}, {"backend": "B", "connector": nixl_push(enforce_handshake_compat=False)}, "backend"),
    ],
)
def test_what_nixl_refuses_when_it_pushes(prefill, decode, reason):
    report = pair_report(nixl_push(), prefill, decode)
    assert (report.verdict, report.evidence["transfer"]["outcome"]) == (
        "inconclusive",
        "impossible",
    )
    assert reason in " ".join(report.evidence["transfer"]["reasons"])


@pytest.mark.parametrize("connector", [NIXL, nixl_push()])
def test_nixl_refuses_groups_in_another_order(connector):
    prefill = made_up_plan(connector=connector)
    decode = msgspec.structs.replace(prefill, groups=prefill.groups[::-1])
    assert "into different groups" in report_of(prefill, decode).summary


@pytest.mark.parametrize(
    ("connector", "decode"),
    [
        (nixl_push(), {"tp": 2}),
        (nixl_push(enforce_handshake_compat=False), {"backend": "B"}),
    ],
)
def test_what_nixl_does_not_refuse_when_it_pushes(connector, decode):
    assert pair_report(connector, {}, decode).evidence["transfer"]["outcome"] == "unknown"


def test_the_bundled_connector_must_have_one_mode_on_both_sides():
    pull, push = (
        ConnectorInfo(name="bundled", options={"digest": True, "transfer_mode": mode})
        for mode in ("pull", "push")
    )
    assert "pull on P and push on D" in pair_report(pull, {}, {"connector": push}).summary
    assert pair_report(push, {}, {"tp": 2}).verdict == "pass"


def test_a_window_moves_only_what_the_first_query_reads():
    plan = made_up_plan(family=None, window=64)
    moved = [row["bytes"] for row in report_of(plan, lengths=[1, 2, 64, 65]).evidence["prompts"]]
    assert moved == [tokens * 4 * 32 * 2 * 2 for tokens in (0, 1, 63, 63)]


def test_a_chunk_moves_only_from_its_start():
    plan = made_up_plan(family=None, window=64)
    plan = replace(plan, groups=(replace(plan.groups[0], kind="chunked-attention"),))
    moved = [row["bytes"] for row in report_of(plan, lengths=[64, 65, 70]).evidence["prompts"]]
    assert moved == [tokens * 4 * 32 * 2 * 2 for tokens in (63, 0, 5)]


def test_blocks_under_unknown_rules_have_no_total():
    plan = made_up_plan()
    groups = (msgspec.structs.replace(plan.groups[0], kind="other"), plan.groups[1])
    report = report_of(msgspec.structs.replace(plan, groups=groups), lengths=[10])
    assert report.evidence["prompts"][0]["bytes"] is None


def test_a_prompt_past_the_context_is_refused():
    with pytest.raises(UsageError, match="does not fit"):
        report_of(made_up_plan(), lengths=[4096])
