"""Sends the workload through a router, and compares state on whichever route each request took."""

import itertools
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from hybridkv.client.engine import EngineClient, RequestFailed
from hybridkv_checks.compare.audit import Seen, TransferAudit
from hybridkv_checks.compare.ledger import Ledger, outcome_of
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.scenario.engines import Probes
from hybridkv_checks.scenario.prompts import Prompt
from hybridkv_checks.transfer.driver import Driver, Route, RunSettings
from hybridkv_checks.wording import counted

# A router chooses as it likes, so further laps are sent in the hope of the routes still due.
_LAPS_FOR_EACH_ROUTE = 4
_NEW_TOKENS = 1
_UNSEEN_HINT = (
    "Give every engine behind the router. If it retries, drops vllm_xargs from a request's body, "
    "or sends short prompts to decode alone, use --watch or longer --lengths."
)


class RoutedDriver(Driver):
    """`due` are the routes that nothing else checks. The run is inconclusive without them."""

    def __init__(self, settings: RunSettings, probes: Probes, due: Sequence[Route]) -> None:
        super().__init__(settings)
        self._probes, self._due = probes, due
        self._ledgers: dict[Route, Ledger] = {}
        self._longest: dict[Route, int] = {}
        """This has the longest prompt that moved on each route."""
        self._long_enough = self._longest_drawn = 0
        self._sent = self._unseen = 0
        self._failures: list[Finding] = []

    @property
    def failed(self) -> bool:
        return any(ledger.failed for ledger in self._ledgers.values())

    def rounds(self) -> Generator[None, None, None]:
        workload = self.settings.workload
        audit = TransferAudit(self._probes, self.settings.memory_budget)
        most = workload.requests and workload.requests * max(len(self._due), 1)
        requests = itertools.islice(self._requests(audit), most)
        with closing(EngineClient(self._probes.deployment, "router")) as router:
            while batch := list(itertools.islice(requests, workload.concurrency)):
                for seen in self.settings.together(lambda r: self._send(router, audit, *r), batch):
                    self._add(seen)
                if self._unseen == self._sent > 2 or self._is_hopeless():
                    return
                yield

    def reports(self, environment: dict[str, Any]) -> dict[Route, Report]:
        gaps = [*self.gaps, *self._failures[:1]]
        if unseen := self._unseen - len(self._failures):
            message = (
                f"The probes did not see {unseen:,} of {counted(self._sent, 'request')} on both a "
                "prefill and a decode engine."
            )
            gaps.append(Finding.of("transfer-not-seen", message, _UNSEEN_HINT))
        message = (
            "Requests could be sent only through the router, so D's state was compared with P's, "
            "and with no recompute or run without a transfer."
        )
        notes = [*self.notes, Finding.of("references-not-run", message)]
        hint = "Send more with --requests, or give the engines' own API ports."
        untried = Finding.of("route-not-tried", "The router sent no long prompt this way.", hint)
        reports = {
            route: ledger.report(environment, {}, gaps)
            for route, ledger in self._ledgers.items()
            if route not in self._due and ledger.proves_anything
        }
        for route in self._due:
            ledger = self._ledgers.get(route, Ledger())
            is_tried = self._had_long_prompt(route) or ledger.failed
            own_gaps = gaps if gaps or is_tried else [untried]
            reports[route] = ledger.report(environment, {}, [*own_gaps, *notes])
        return reports or {Route("", "", True): Ledger().report(environment, {}, gaps)}

    def _had_long_prompt(self, route: Route) -> bool:
        """A prompt is long if it has more than a block, or is as long as any in the workload."""
        return self._longest.get(route, -1) >= self._long_enough

    def _is_covered(self, route: Route) -> bool:
        return self._had_long_prompt(route) and not self._ledgers[route].has_untried_replicas

    def _is_hopeless(self) -> bool:
        ledgers = self._ledgers.values()
        return len(ledgers) >= max(len(self._due), 1) and all(one.hopeless for one in ledgers)

    def _requests(self, audit: TransferAudit) -> Iterator[tuple[int, Prompt, str]]:
        # A front end may have no /tokenize, so the user's prompts go as they are.
        prompts = self.settings.workload.prompts
        for lap, (cases, salt) in enumerate(self.laps(audit.edges, (), endless=True), 1):
            drawn = [Prompt(case.label, case.tokens) for case in cases]
            self._longest_drawn = max([self._longest_drawn, *(len(it.content) for it in drawn)])
            for prompt in itertools.chain(drawn, prompts):
                yield next(self.settings.numbers), prompt, salt
            is_done = lap >= _LAPS_FOR_EACH_ROUTE * len(self._due)
            is_done |= all(map(self._is_covered, self._due))
            if is_done and not self.settings.workload.repeats:
                return

    def _send(
        self, router: EngineClient, audit: TransferAudit, number: int, prompt: Prompt, salt: str
    ) -> Seen | RequestFailed | None:
        is_chat = not isinstance(prompt.content, str) and prompt.token_ids is None
        audited, failure = audit.watch(capture=True), None
        body = {
            "model": self._probes.deployment.served_model_name,
            "messages" if is_chat else "prompt": prompt.content,
            "max_tokens": _NEW_TOKENS,
            "cache_salt": salt,
            **audited.fields,
        }
        try:
            router.post(
                "/v1/chat/completions" if is_chat else "/v1/completions", json.dumps(body).encode()
            )
        except RequestFailed as error:
            failure = error
        seen = audit.examine(audited, number, prompt.label, failure)
        return seen if seen and (not failure or seen.evidence.load_failure) else failure

    def _add(self, seen: Seen | RequestFailed | None) -> None:
        self._sent += 1
        if not isinstance(seen, Seen):
            self._unseen += 1
            if seen is not None:
                self._failures.append(Finding.of("request-failed", seen.message, level="gap"))
            return
        route, evidence = Route(*seen.engines, via_router=True), seen.evidence
        if route not in self._ledgers:
            self._ledgers[route] = Ledger(("moved", "transfer"))
            self._ledgers[route].note_coverage(seen.coverage)
            if evidence.replicas and route in self._due:
                replicas = (self._probes[name].replicas for name in seen.engines)
                self._ledgers[route].expect_replicas(*replicas)
        ledger, length = self._ledgers[route], evidence.prompt_tokens
        enough = min(max(length, self._longest_drawn), evidence.largest_block + 2)
        self._long_enough = max(self._long_enough, enough)
        if evidence.moved:
            self._longest[route] = max(self._longest.get(route, 0), length)
        if seen.over_budget and evidence.moved:
            ledger.note_blind("transfer: the captures did not fit the memory budget")
        outcome = outcome_of(evidence, ledger.add(evidence))
        self.settings.tell(route, evidence.number, evidence.prompt_tokens, evidence.label, outcome)
