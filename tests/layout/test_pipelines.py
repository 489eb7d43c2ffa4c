"""The verdict on a transfer from or to a pipeline, and how its stages are shown."""

import pytest
from msgspec.structs import replace

from hybridkv.probe.cache_plan.records import ConnectorInfo, Stage
from hybridkv.probe.cache_plan.stages import joined_stages
from hybridkv_checks.report.files import write_report
from hybridkv_cli.pages import layout_lines
from tests.layout.support import BUNDLED, NIXL, made_up_plan, report_of

PRODUCER = replace(NIXL, options=NIXL.options | {"kv_role": "kv_producer"})
ATTENTION, STATE = "layers.0.attn", "layers.1.mixer"
APART = ((ATTENTION,), (STATE,))
TOGETHER = ((ATTENTION, STATE), ())


def plan_of(stages=(), **fields):
    sized = tuple(Stage(layers=it, block_bytes=1000 + at) for at, it in enumerate(stages))
    return made_up_plan(**{"vllm": "0.36.0", "pp": len(stages) or 1, "stages": sized} | fields)


def test_each_stage_is_shown_with_its_own_layers_and_size(tmp_path):
    report = report_of(plan_of(APART), plan_of())
    text = "\n".join(map(str, layout_lines(report, 120)))
    assert f"0  1,000 bytes: {ATTENTION}\n  1  1,001 bytes: {STATE}" in text
    assert "The layers of D come from stage 0 of P and stage 1 of P." in text
    assert report.evidence["transfer"]["outcome"] == "possible"
    write_report(report, tmp_path)
    assert '"Block, bytes a rank">1,001<' in (tmp_path / "report.html").read_text()


def test_a_later_stages_refusal_and_facts_count():
    def joined(later):
        return joined_stages([plan_of(), plan_of(connector=later)]).connector

    assert joined(ConnectorInfo(name="bundled", refusal="No")).refusal == "No"
    assert joined(replace(BUNDLED, must_match={"a": "b"})).must_match == {"a": "b"}


@pytest.mark.parametrize(
    ("prefill", "decode", "words"),
    [
        ({}, {}, None),
        ({}, {"stages": TOGETHER}, "D is a pipeline"),
        ({"connector": NIXL}, {}, "kv_producer"),
        ({"stages": APART}, {}, "Stage 1 of P has only recurrent state"),
        ({"vllm": "0.35.0"}, {"vllm": "0.35.0"}, "needs vLLM 0.36"),
        ({"memory_order": "BLHNC"}, {"memory_order": "BLHNC"}, "packs all layers"),
    ],
)
def test_nixl_takes_only_some_pipelines(prefill, decode, words):
    prefill = plan_of(**{"stages": TOGETHER, "connector": PRODUCER} | prefill)
    transfer = report_of(prefill, plan_of(connector=NIXL, **decode)).evidence["transfer"]
    assert transfer["outcome"] == ("impossible" if words else "possible")
    assert not words or words in transfer["reasons"][0]
