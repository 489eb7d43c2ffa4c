"""Sends the workload to engines that have no probe, and judges what HTTP shows."""

import secrets
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from hybridkv.client.engine import EngineClient
from hybridkv.compat.known_bugs import KNOWN_BUGS, Match, PairFacts, Side, State
from hybridkv.launch import Attached
from hybridkv_checks.compare.counters import Counters, for_counting, judge_reply, probe_absent
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.judge import RequestFault
from hybridkv_checks.compare.known_bugs import known_bug
from hybridkv_checks.compare.ledger import OVER_HTTP, Ledger
from hybridkv_checks.compare.logprobs import (
    LogprobNoise,
    noise_gaps,
)
from hybridkv_checks.report.builder import CheckBuilder
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.records import Report, Status
from hybridkv_checks.scenario.inputs import with_adapters
from hybridkv_checks.scenario.records import Edges, Round
from hybridkv_checks.scenario.runner import Sent, Way, predict, run_round
from hybridkv_checks.verify.driver import Driver, Route, RunSettings, TokenizedPrompts
from hybridkv_checks.verify.http_outputs import HttpOutputs
from hybridkv_checks.wording import listed

# Neither is published. A guess only decides which lengths are tried.
_CHUNK, _CONTEXT = 512, 2048
# Its largest token id is a lower bound on the vocabulary, which is not published either.
_SAMPLE = "The quick brown fox jumps over the lazy dog, with 12 of them; how many were there?"


class UnprobedDriver(Driver):
    """D's counters cannot tell requests apart, so only lone ones show whether state moved."""

    def __init__(self, settings: RunSettings, route: Route, engines: Attached) -> None:
        super().__init__(settings)
        self._route, self._engines = route, engines
        self._names = engines.names() if route.via_router else [route.prefill, route.decode]
        self._ledger = Ledger(OVER_HTTP, self._explain, settings.workload.allow)
        self._noise = LogprobNoise()

    @property
    def failed(self) -> bool:
        return self._ledger.failed

    def reports(self, environment: dict[str, Any]) -> dict[Route, Report]:
        engines = self._engines
        unprobed = listed(name for name in self._names if name in engines.without_probe)
        absent = probe_absent(unprobed, accepted=engines.http_only)
        remarks = [*self.remarks, *([] if self.failed else noise_gaps(self._noise)), absent]
        evidence: Evidence = {"logprob_limit": self._noise.limit}
        report = self._ledger.report(environment, evidence, remarks, self._more_checks())
        return {self._route: report}

    def _more_checks(self) -> list[CheckBuilder]:
        return []

    def rounds(self) -> Generator[None, None, None]:
        names = [*self._names, "router"] if self._route.via_router else self._names
        with ExitStack() as stack:
            clients = [
                stack.enter_context(closing(EngineClient(self._engines, name))) for name in names
            ]
            decodes = [client for client in clients if client.endpoint.role == "decode"]
            self._prefill, self._decode = prefill, _ = clients[0], decodes[0]
            self._way = Way(prefill, self._decode, lambda t, p: for_counting(t, prefill, len(p)))
            if self._route.via_router:
                self._way = Way(None, clients[-1])
            # Behind a router any engine may have answered, so each one's rounding counts.
            others = [one for one in clients[: len(self._names)] if one is not self._decode]
            self._counters = Counters(decodes, self._route.via_router)
            edges = self._guess_edges()
            self._outputs = HttpOutputs(self._way, self._decode, others, edges)
            self._noise = self._outputs.noise
            prompts = self.settings.workload.prompts
            if self.settings.workload.is_default and not self._route.via_router:
                edges = with_adapters(edges, clients, self.remarks)
            given = TokenizedPrompts(prompts, prefill, edges.max_model_len, None)
            for round_ in self.workload_rounds(edges, given):
                for sent, moved in self._send(round_):
                    evidence = self._evidence(sent, moved)
                    self.settings.tell(self._route, evidence, self._ledger.add(evidence))
                if self._ledger.hopeless:
                    return
                yield

    def _guess_edges(self) -> Edges:
        model, info = self._engines.served_model_name, self._engines.info
        return Edges(
            block_sizes=frozenset(self._counters.block_sizes),
            windows=frozenset(),
            chunk=_CHUNK,
            max_model_len=min(info[n].models.get(model) or _CONTEXT for n in self._names),
            vocab_size=max(self._prefill.tokenize(_SAMPLE)) + 1,
        )

    def _send(self, round_: Round) -> list[tuple[Sent, Status]]:
        if len(round_.requests) > 1:
            return [(sent, "not-applicable") for sent in run_round(round_, lambda _: self._way)]
        # With a salt of its own, all that D did not compute came from P.
        before = self._counters.read()
        (sent,) = run_round(replace(round_, salt=secrets.token_hex(8)), lambda _: self._way)
        if not (reply := sent.completion):
            return [(sent, "not-applicable")]
        # Behind a router, D reports P's count.
        if reply.cached_tokens is None or self._route.via_router:
            return [(sent, self._counters.judge_since(before, [len(sent.prompt)]))]
        block_size = max(self._counters.block_sizes)
        return [(sent, judge_reply(reply.cached_tokens, len(sent.prompt), block_size))]

    def _evidence(self, sent: Sent, moved: Status, salt: str = "") -> RequestEvidence:
        evidence = RequestEvidence(
            number=next(self.settings.numbers),
            label=sent.request.label,
            prompt_tokens=len(sent.prompt),
            prefilled=0,
            counted=moved,
            edited_history=bool(sent.request.dropped),
            paths=["another adapter"] if sent.request.adapter else [],
        )
        if sent.failure:
            # A prompt that fails with no transfer too is no fault of the transfer.
            predict(self._decode, sent.tokens, len(sent.prompt))
            # vLLM answers a failed load so. Other errors tell of overload, or of a proxy.
            if sent.failure.status != 500:
                raise sent.failure
            evidence.load_failure = sent.failure.message
        elif sent.completion:
            self._outputs.examine(
                evidence,
                sent.tokens,
                sent.completion,
                calibrates=not self.failed,
                salt=salt,
                adapter=sent.request.adapter,
            )
        return evidence

    def _explain(self, fault: RequestFault) -> Match | None:
        """HTTP tells nothing of the settings, so only a bug that the user has named is known."""
        allowed = self.settings.workload.allow
        side = Side(vllm=self._engines.info[self._decode.name].vllm, bidirectional=True)
        connectors = [name for bug in allowed for name in KNOWN_BUGS[bug].connectors]
        state = State(recurrent=True, families=("linear attention", "compressed conv"))
        pair = PairFacts(prefill=side, decode=side, connectors=connectors, state=state)
        # P computes one token of a prompt of two.
        evidence = fault.evidence
        evidence.decode_padded = evidence.short_start = evidence.prompt_tokens <= 2
        return known_bug(fault, pair, among=allowed)
