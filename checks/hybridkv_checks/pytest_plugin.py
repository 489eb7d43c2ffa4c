"""Runs `verify-cache` under pytest, with one test for each scenario.

    from hybridkv_checks.pytest_plugin import CacheConformance

    class TestMyConnector(CacheConformance):
        connector = "my_package.connector:MyConnector"

No entry point loads this module, so a pytest run that does not import it pays nothing.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from hybridkv.connector_table import EXTRA
from hybridkv.launch import DEFAULT_MODEL, Pair, PairConfig, launch_pair, plan_pair
from hybridkv.transfer_config import KV_TRANSFER_FLAG
from hybridkv_checks import Workload, verify_cache, write_report
from hybridkv_checks.scenario.caches import SCENARIOS


class CacheConformance:
    """Each subclass starts one engine, which all its tests share."""

    connector = "none"
    """This takes the values of --connector."""
    extra_config: Mapping[str, Any] = {}
    """This is the connector's kv_connector_extra_config."""
    model = DEFAULT_MODEL
    tp = 1
    device = "auto"
    vllm_args: Sequence[str] = ()
    allow: Sequence[str] = ()

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Pair]:
        extra = (
            [KV_TRANSFER_FLAG, json.dumps({EXTRA: cls.extra_config})] if cls.extra_config else []
        )
        config = PairConfig(
            model=cls.model,
            offloader=cls.connector,
            decode_tp=cls.tp,
            device=cls.device,
            vllm_args=[*extra, *cls.vllm_args],
            one_engine=True,
            router=False,
            probe=True,
        )
        with launch_pair(plan_pair(config), tmp_path_factory.mktemp("engine")) as engine:
            yield engine

    @pytest.mark.parametrize("scenario", SCENARIOS)
    def test_scenario(self, engine: Pair, scenario: str, tmp_path: Path) -> None:
        report = verify_cache(engine, Workload(scenarios=[scenario], allow=self.allow))
        if reason := report.evidence.get("scenarios_not_sent", {}).get(scenario):
            pytest.skip(f"{scenario}: {reason}")
        write_report(report, tmp_path)
        if report.verdict != "pass":
            lines = [finding.text() for finding in report.findings]
            lines.append(f"The report is in {tmp_path}")
            pytest.fail("\n".join([f"{report.verdict}: {report.summary}", *lines]), pytrace=False)
