"""Tries each engine's offloader before a scan. Right tables say nothing of what it serves."""

from hybridkv.connector_table import offloaders_in
from hybridkv_checks.compare.ledger import OF_ONE_ENGINE, Ledger
from hybridkv_checks.report.records import Finding
from hybridkv_checks.scenario.engines import Probes
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET, Workload
from hybridkv_checks.verify.caches import CacheTrial
from hybridkv_checks.verify.driver import RunSettings

_SCENARIOS = ("whole-blocks",)


def offloader_errors(probes: Probes, seed: int) -> list[Finding]:
    settings = RunSettings(Workload(seed=seed), None, DEFAULT_MEMORY_BUDGET, lambda _: None)
    errors: list[Finding] = []
    for name in probes.deployment.names():
        if offloaders_in(probes.deployment.endpoints[name].transfer):
            ledger = Ledger(OF_ONE_ENGINE)
            trial = CacheTrial(settings, probes, name, ledger, is_alone=False)
            for _ in trial.lap(_SCENARIOS):
                pass
            report = ledger.report({}, {}, (), [trial.hits.check(trial.tiers)])
            errors += [finding for finding in report.findings if finding.severity == "error"]
    return errors
