"""Launches each set-up once, and switches its faults on and off."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridkv.compat.contract import features_of_fault
from hybridkv.compat.inspection import MissingInternals, require
from hybridkv.errors import EngineError, UsageError
from hybridkv.faults import FAULTS, FaultSwitch
from hybridkv.faults.tables import SPLIT_BLOCKS
from hybridkv.launch import Pair, PairConfig, keep_imports, launch_pair, plan_pair
from hybridkv.launch.planning.planting import known_fault
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.files import write_report
from hybridkv_checks.report.records import Report, base_environment, vllm_environment
from hybridkv_checks.selftest.cache_cases import CACHE_SETUPS
from hybridkv_checks.selftest.cases import FaultCase, FaultSetup
from hybridkv_checks.selftest.healthy import HEALTHY_SETUPS
from hybridkv_checks.selftest.outcomes import Outcomes
from hybridkv_checks.selftest.table_cases import TABLE_SETUPS
from hybridkv_checks.selftest.transfer_cases import TRANSFER_SETUPS

FAULT_SETUPS = (*TRANSFER_SETUPS, *CACHE_SETUPS, *TABLE_SETUPS)


class SelfTest:
    """Its report can be had at any time, so that an interrupted run keeps what it found."""

    def __init__(self, faults: Sequence[str], healthy: int, device: str) -> None:
        if healthy < 0:
            raise UsageError(f"--healthy must be 0 or more, not {healthy}.")
        named = [known_fault(name) for name in dict.fromkeys(faults)]
        self._healthy = healthy
        self._device = device
        self._launches = 0
        plan = plan_pair(PairConfig(device=device, router=False))
        # The GPU backends that can run a toy take blocks of any size, and so split none.
        self._cpu_only = [
            name for name in FAULTS if plan.device == "cuda" and FAULTS[name].needs == SPLIT_BLOCKS
        ]
        if refused := [name for name in named if name in self._cpu_only]:
            raise UsageError(
                f"{refused[0]} changes nothing in a toy on a GPU.", "Use --device cpu."
            )
        self._wanted = named or [name for name in FAULTS if name not in self._cpu_only]
        self._environment: dict[str, Any] = base_environment() | {
            "device": plan.device,
            **vllm_environment(plan.vllm_version),
            "connectors": [],
            "models": [],
        }
        self.outcomes = Outcomes()

    def report(self) -> Report:
        return self.outcomes.report(self._environment, self._wanted)

    def run(self, folder: Path, progress: Callable[[str], None]) -> None:
        """Logs and each fault's own report go into `folder`."""
        self._folder, self._progress = folder, progress
        if self._cpu_only:
            progress(f"only --device cpu can show {' and '.join(self._cpu_only)}")
        self._switch = FaultSwitch(folder / "planted")
        self._plantable = [name for name in self._wanted if self._has_its_internals(name)]
        fault_setups = self._wired_setups()
        share = -(-self._healthy // len(HEALTHY_SETUPS))
        setups = HEALTHY_SETUPS if share else ()
        with keep_imports():
            for fault_setup in fault_setups:
                cases = self._due(fault_setup)
                while cases:
                    cases = self._try(cases, fault_setup.config)
            for setup in setups:
                with self._surviving(), self._launch(setup.config) as pair:
                    for report in setup.reports(pair, share):
                        self.outcomes.add_healthy(_name(pair), report)

    def _has_its_internals(self, fault: str) -> bool:
        """A fault that this vLLM has no place for is named before any engine starts."""
        command = FAULTS[fault].command
        try:
            require("probe" if command == "verify-transfer" else command, *features_of_fault(fault))
        except MissingInternals as error:
            self._pass_over(fault, error.message, error.hint)
            return False
        return True

    def _pass_over(self, fault: str, reason: str, hint: str = "") -> None:
        self._progress(f"{fault} cannot be tried. {reason}")
        self.outcomes.add_gap("vllm-internals-missing", reason, hint)

    def _wired_setups(self) -> list[FaultSetup]:
        """Returns no set-up where no fault can be planted, which the report then tells."""
        with self._surviving():
            return [
                replace(b, config=self._switch.wire(b.config)) for b in FAULT_SETUPS if self._due(b)
            ]
        return []

    def _due(self, fault_setup: FaultSetup) -> list[FaultCase]:
        return [case for case in fault_setup.cases if case.fault in self._plantable]

    def _try(self, cases: list[FaultCase], config: PairConfig) -> list[FaultCase]:
        """Returns the trials that need a new pair, since an engine died under an earlier one."""
        left = list(cases)
        with self._surviving(), self._launch(config) as pair:
            answers: dict[object, tuple[object, object]] = {}
            passed: set[object] = set()
            while left:
                case = left[0]
                if reason := self._switch.why_unplantable(case.fault):
                    self._pass_over(left.pop(0).fault, reason)
                    continue
                if case.check not in passed:
                    if not self.outcomes.add_healthy(_name(pair), case.check(pair)):
                        break
                    passed.add(case.check)
                if case.outputs not in answers:
                    answers[case.outputs] = case.outputs(pair), case.outputs(pair)
                self._plant(left.pop(0), pair, answers[case.outputs])
                if case.may_linger:
                    # Without a new pass, the next failure could be left over from this fault.
                    passed.clear()
        return left if len(left) < len(cases) else []

    def _plant(self, case: FaultCase, pair: Pair, healthy_answers: tuple[object, object]) -> None:
        fault = FAULTS[case.fault]
        try:
            self._switch.plant(fault.name)
            earlier_firings = pair.firings()
            report = case.check(pair)
            firings = pair.firings() - earlier_firings
            if report.verdict == "inconclusive":
                # An engine that the mechanism has ended says nothing of what the check can catch.
                pair.raise_if_dead()
            try:
                changed: bool | None = case.outputs(pair) not in healthy_answers
                if changed and healthy_answers[0] != healthy_answers[1]:
                    changed = None
            except EngineError:
                changed = True
            guarded = None
            if fault.refusal:
                self._switch.plant(fault.name, guarded=True)
                guarded = case.check(pair)
        finally:
            self._switch.plant(None)
        write_report(report, self._folder / "faults" / fault.name)
        row = self.outcomes.add_planted(
            fault, report, firings=firings, output_changed=changed, guarded=guarded
        )
        outcome = f"caught as {fault.code}" if row.caught else "MISSED"
        self._progress(f"{fault.name}: {outcome if firings else 'NEVER FIRED'}")
        pair.raise_if_dead()

    def _launch(self, config: PairConfig) -> AbstractContextManager[Pair]:
        plan = plan_pair(replace(config, probe=True, router=False, device=self._device))
        for key, value in (("connectors", plan.connector), ("models", plan.config.model)):
            self._environment[key] = sorted({*self._environment[key], value})
        self._progress(f"starting {plan.config.model} on {plan.connector}")
        self._launches += 1
        return launch_pair(plan, self._folder / f"pair-{self._launches}")

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """One pair that dies, or that this machine cannot hold, does not stop the others."""
        try:
            yield
        except (EngineError, UsageError) as error:
            is_missing = isinstance(error, MissingInternals)
            code: Code = "vllm-internals-missing" if is_missing else "engine-error"
            self.outcomes.add_gap(code, error.message, error.hint)


def _name(pair: Pair) -> str:
    config = pair.plan.config
    tp = config.decode_tp if config.one_engine else f"{config.prefill_tp} to {config.decode_tp}"
    return f"{config.model}, TP {tp}, {pair.plan.connector}"
