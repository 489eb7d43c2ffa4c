"""The options that say what `verify-transfer` and `verify-cache` send."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from hybridkv_checks import Workload
from hybridkv_checks.scenario.prompts import PromptFile
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET
from hybridkv_cli.options import quantities
from hybridkv_cli.options.groups import option, switch
from hybridkv_cli.options.known_bugs import KnownBugOptions

workload_option = partial(option, panel="Workload")
_workload_switch = partial(switch, panel="Workload")


@dataclass(frozen=True, kw_only=True)
class WorkloadOptions(KnownBugOptions):
    lengths: Annotated[
        str | None,
        workload_option(
            "--lengths",
            "N,N,...",
            "Send random prompts of these lengths, in tokens. "
            "Default: a scenario of edges, shared prefixes, second turns and a busy batch.",
        ),
    ] = None
    prompts: Annotated[
        Path | None,
        workload_option(
            "--prompts", "FILE", "Send lines of text, or JSONL with prompt, messages or token_ids."
        ),
    ] = None
    concurrency: Annotated[
        int, workload_option("--concurrency", "N", "Requests in flight at once.")
    ] = 1
    requests: Annotated[
        int | None,
        workload_option(
            "--requests", "N", "Repeat the prompts until each prefill-decode pair has had N."
        ),
    ] = None
    duration: Annotated[
        str | None,
        workload_option("--duration", "TIME", "Repeat them for this long: 90, 20m, 2h."),
    ] = None
    until_fail: Annotated[
        bool, _workload_switch("--until-fail", "Repeat them until one fails.")
    ] = False
    seed: Annotated[int, workload_option("--seed", "N", "Chooses the random prompts.")] = 0
    save: Annotated[
        bool, switch("--save", "Keep each request's cache state, as captures for `hybridkv diff`.")
    ] = False
    memory_budget: Annotated[
        str | None,
        option(
            "--memory-budget",
            "SIZE",
            "Memory for each engine's captures. "
            f"Default: {DEFAULT_MEMORY_BUDGET >> 30}GiB, or 1GiB with --watch.",
        ),
    ] = None

    def workload(self) -> Workload:
        lengths, duration = self.lengths, self.duration
        return Workload(
            lengths=() if lengths is None else quantities.whole_numbers("--lengths", lengths),
            prompts=() if self.prompts is None else PromptFile(self.prompts),
            concurrency=self.concurrency,
            requests=self.requests,
            duration=None if duration is None else quantities.seconds("--duration", duration),
            until_fail=self.until_fail,
            seed=self.seed,
            allow=self.allowed(),
        )

    def budget(self) -> int | None:
        text = self.memory_budget
        return None if text is None else quantities.byte_count("--memory-budget", text)
