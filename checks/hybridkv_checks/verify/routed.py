"""Sends the workload through a router, and compares state on whichever route each request took."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

from hybridkv.client.engine import EngineClient, RequestFailed
from hybridkv.errors import EngineError
from hybridkv_checks.compare.audit import TransferAudit
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.judge import first_fault
from hybridkv_checks.compare.ledger import THROUGH_A_ROUTER, Ledger
from hybridkv_checks.compare.logprobs import noise_gaps
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.scenario.engines import Probes
from hybridkv_checks.scenario.prompts import Prompt
from hybridkv_checks.scenario.records import Request, Round
from hybridkv_checks.scenario.runner import Way
from hybridkv_checks.verify.driver import Driver, Route, RunSettings, limited
from hybridkv_checks.verify.http_outputs import HttpOutputs
from hybridkv_checks.verify.witness import Witness, Witnessed
from hybridkv_checks.wording import counted

# A router chooses as it likes, so further laps are sent in the hope of the routes still due.
_LAPS_FOR_EACH_ROUTE = 4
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
        self._outputs: HttpOutputs | None = None

    @property
    def failed(self) -> bool:
        return any(ledger.failed for ledger in self._ledgers.values())

    def rounds(self) -> Generator[None, None, None]:
        workload = self.settings.workload
        audit = TransferAudit(self._probes, self.settings.memory_budget)
        witness = Witness(audit, is_routed=True, needs_values=False)
        most = workload.requests and workload.requests * max(len(self._due), 1)
        with closing(EngineClient(self._probes.deployment, "router")) as router:
            self._note_inputs_left_out(router)
            # With the probe's own port, the router is the only way to an engine's API.
            decode = self._probes.client(self._probes.deployment.names("decode")[0])
            reference = router if self._due else decode
            self._outputs = HttpOutputs(Way(None, router), reference, (), audit.edges)
            for round_ in limited(self._rounds(audit), most):
                with witness.watching(round_, way_of=lambda _: Way(None, router)) as requests:
                    for seen in requests:
                        self._add(seen, witness, audit)
                if self._unseen == self._sent > 2 or self._is_hopeless():
                    return
                yield

    def reports(self, environment: dict[str, Any]) -> dict[Route, Report]:
        gaps = [*self.remarks, *self._failures[:1]]
        if self._outputs and not self.failed:
            gaps += noise_gaps(self._outputs.noise)
        if unseen := self._unseen - len(self._failures):
            message = (
                f"The probes did not see {unseen:,} of {counted(self._sent, 'request')} on both a "
                "prefill and a decode engine."
            )
            gaps.append(Finding.of("transfer-not-seen", message, _UNSEEN_HINT))
        message = (
            "Requests could be sent only through the router, so only the answers, and not the "
            "state, were held to runs without a transfer."
        )
        notes = [Finding.of("references-not-run", message)]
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
            is_excused = is_tried or any(remark.gap for remark in gaps)
            own_gaps = gaps if is_excused else [*gaps, untried]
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

    def _note_inputs_left_out(self, router: EngineClient) -> None:
        """On any route that is not due here, another driver sends them."""
        if not (self._due and self.settings.workload.is_default):
            return
        has_inputs = any(self._probes[name].facts.images for name in self._due[0][:2])
        with suppress(EngineError):
            has_inputs = has_inputs or bool(router.adapters())
        if has_inputs:
            message = "No image and no adapter was tried, since only a router reaches the engines."
            self.remarks.append(Finding.of("input-not-tried", message))

    def _rounds(self, audit: TransferAudit) -> Iterator[Round]:
        workload = self.settings.workload
        is_default = workload.is_default
        lengths = [audit.edges.max_model_len] if is_default else workload.lengths
        self._longest_drawn = max(lengths, default=0)
        given = _Untokenized(workload.prompts)
        laps = self.laps(audit.edges, given, audit.budget_share, endless=True)
        for lap, rounds in enumerate(laps, 1):
            yield from rounds
            is_done = lap >= _LAPS_FOR_EACH_ROUTE * len(self._due)
            if (is_done or all(map(self._is_covered, self._due))) and not workload.repeats:
                return

    def _add(self, seen: Witnessed, witness: Witness, audit: TransferAudit) -> None:
        self._sent += 1
        number, failure = next(self.settings.numbers), seen.sent.failure
        evidence = witness.evidence(seen, number) if seen.legs else None
        if not seen.legs or not evidence or (failure and not evidence.load_failure):
            self._unseen += 1
            if failure:
                self._failures.append(Finding.of("request-failed", failure.message, level="gap"))
            return
        route = Route(seen.legs[0].engine, seen.legs[1].engine, via_router=True)
        if route not in self._ledgers:
            ledger = self._ledgers[route] = self.new_ledger(route, self._probes, THROUGH_A_ROUTER)
            ledger.note_coverage(audit.coverage)
            ledger.possible_paths = audit.possible_paths
            if evidence.replicas and route in self._due:
                ledger.expect_replicas(*(self._probes[name].replicas for name in route[:2]))
        ledger, length = self._ledgers[route], evidence.prompt_tokens
        enough = min(max(length, self._longest_drawn), evidence.largest_block + 2)
        self._long_enough = max(self._long_enough, enough)
        if evidence.moved:
            self._longest[route] = max(self._longest.get(route, 0), length)
        if any(leg.trace.over_budget for leg in seen.legs) and evidence.moved:
            ledger.note_blind("transfer: the captures did not fit the memory budget")
        self._examine_outputs(evidence, seen)
        self.settings.tell(route, evidence, ledger.add(evidence))

    def _examine_outputs(self, evidence: RequestEvidence, seen: Witnessed) -> None:
        assert seen.legs is not None
        reply, stints = seen.sent.completion, seen.legs[1].stints
        if seen.sent.request.hangs_up:
            evidence.not_due.append("outputs")
        if not (self._outputs and reply and stints) or first_fault(evidence):
            return
        # The router may have tokenized the prompt, so its tokens are those that D had.
        prompt = stints[0].tokens[: evidence.prompt_tokens]
        try:
            if not reply.answer:
                raise RequestFailed("Its reply has no logprobs with token ids.")
            self._outputs.examine(evidence, prompt, reply, calibrates=not self.failed)
        except RequestFailed as failure:
            self._outputs = None
            message = f"No reference could run through the router. {failure.message}"
            self.remarks.append(Finding.of("references-not-run", message, level="gap"))


class _Untokenized:
    """A front end may have no /tokenize, so the user's prompts go as they are."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self._prompts = prompts

    def __iter__(self) -> Iterator[Request]:
        return (Request(prompt.label, prompt.content) for prompt in self._prompts)
