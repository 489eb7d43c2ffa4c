"""Launches the pair of a soak, and reports on it however the run ends."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hybridkv.errors import EngineError, HybridKVError, UsageError
from hybridkv.launch import PairPlan
from hybridkv.launch.across import PairAcross, launch_across
from hybridkv.launch.other_weights import NoOtherWeights, UpdatableModel, updatable
from hybridkv_checks.report.firings import with_firings
from hybridkv_checks.report.records import Report, pair_environment
from hybridkv_checks.soak.judge import judge_soak
from hybridkv_checks.soak.options import SoakOptions
from hybridkv_checks.soak.records import Ending, SoakRecord
from hybridkv_checks.soak.rounds import Enough, Rounds

_POLL_SECONDS = 0.05
_DEATH_NOTICE_SECONDS = 3.0


def run_soak(
    plan: PairPlan,
    options: SoakOptions,
    log_dir: Path,
    progress: Callable[[str], None] = lambda _: None,
) -> Report:
    """Launches `plan`, which is from `plan_soak`. A death or Ctrl-C also ends in a report."""
    record, lock = SoakRecord(planned_requests=options.requests), threading.Lock()
    with ExitStack() as stack:
        pair = None
        try:
            model: UpdatableModel | None = None
            try:
                if not options.update:
                    raise NoOtherWeights("It was switched off.")
                model = stack.enter_context(updatable(plan, progress))
            except NoOtherWeights as reason:
                record.update_left_out, options = reason.message, replace(options, update=False)
                progress(f"no rolling update: {reason.message}")
            launched = model.plan if model else plan
            pair = stack.enter_context(launch_across(launched, log_dir, progress))
            Rounds(pair, model, options, record, lock, progress).run()
        except UsageError:
            raise
        except Enough as enough:
            record.ending = Ending(cause="enough", message=str(enough))
        except HybridKVError as error:
            death = _death(pair) if pair and record.rounds else None
            error = death or error
            record.ending = Ending(
                cause="died" if death else "error", message=error.message, hint=error.hint
            )
        except KeyboardInterrupt:
            record.ending = Ending(cause="interrupted", message="The run was interrupted.")
        # It is judged before the engines stop: requests that the stop cuts off prove nothing.
        with lock:
            report = judge_soak(record, pair_environment(plan))
    report.evidence |= {
        "seed": options.seed,
        "concurrency": options.concurrency,
        "patience": options.patience,
    }
    return with_firings(report, pair.firings()) if pair else report


def _death(pair: PairAcross) -> EngineError | None:
    """An engine fails its requests a moment before its processes are seen to end."""
    deadline = time.monotonic() + _DEATH_NOTICE_SECONDS
    try:
        while time.monotonic() < deadline:
            pair.raise_if_dead()
            time.sleep(_POLL_SECONDS)
    except EngineError as error:
        return error
    return None
