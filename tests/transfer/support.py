import json
import tempfile
from contextlib import contextmanager

import pytest

from hybridkv.launch import PairConfig, launch_pair, plan_pair

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT_NOTE = "draft-slot-not-recomputed"


def mtp(drafts):
    return "--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": drafts})


@contextmanager
def probed_pair(model="toy:nemotron-h", connector="nixl", wire=lambda config: config, **fields):
    fields = {"device": "cpu", "router": False} | fields
    config = wire(PairConfig(model=model, connector=connector, probe=True, **fields))
    with tempfile.TemporaryDirectory() as logs, launch_pair(plan_pair(config), logs) as pair:
        yield pair


def outcome(report):
    return report.verdict, [finding.code for finding in report.findings]


def assert_clean(report, *notes):
    assert outcome(report) == ("pass", [*notes]), "\n".join(f.text() for f in report.findings)
    assert report.evidence["differing_bytes"] == 0
    assert [check.status for check in report.checks] == ["pass"] * 8


def download_or_skip(model):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{model} is not cached and the hub is out of reach: {type(error).__name__}")
