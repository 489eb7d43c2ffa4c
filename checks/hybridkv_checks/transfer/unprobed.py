"""Sends the workload to engines that have no probe, and gathers what HTTP shows."""

import itertools
import random
import secrets
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any

from hybridkv.client.engine import Completion, EngineClient, RequestFailed
from hybridkv.client.handoff import hand_over
from hybridkv.errors import EngineError
from hybridkv.launch import Attached
from hybridkv_checks.compare.counters import Counters, for_counting, judge_reply, probe_absent
from hybridkv_checks.report.records import Report, Status
from hybridkv_checks.scenario.workload import Case, Edges, random_tokens
from hybridkv_checks.transfer.driver import Driver, Route, RunSettings, TokenizedPrompts
from hybridkv_checks.transfer.outputs import Answered, Logprobs, OutputLedger, distance
from hybridkv_checks.wording import listed

_LOGPROBS = 5
_TRIES = 3
_CALIBRATION_PROMPTS = 8
# Neither is published. A guess only decides which lengths are tried.
_CHUNK, _CONTEXT = 512, 2048
# Its largest token id is a lower bound on the vocabulary, which is not published either.
_SAMPLE = "The quick brown fox jumps over the lazy dog, with 12 of them; how many were there?"


class _LoadFailed(EngineError):
    pass


class UnprobedDriver(Driver):
    """Requests go one at a time, since D's counters could not tell several apart."""

    def __init__(self, settings: RunSettings, route: Route, engines: Attached) -> None:
        super().__init__(settings)
        self._route, self._engines = route, engines
        self._names = engines.names() if route.via_router else [route.prefill, route.decode]
        self._ledger = OutputLedger()
        self._rng = random.Random(0)
        self._has_calibrated = False

    @property
    def failed(self) -> bool:
        return self._ledger.failed

    def reports(self, environment: dict[str, Any]) -> dict[Route, Report]:
        engines = self._engines
        unprobed = listed(name for name in self._names if name in engines.without_probe)
        remarks = [*self.gaps, probe_absent(unprobed, accepted=engines.http_only), *self.notes]
        return {self._route: self._ledger.report(environment, remarks)}

    def rounds(self) -> Generator[None, None, None]:
        names = [*self._names, "router"] if self._route.via_router else self._names
        with ExitStack() as stack:
            clients = [
                stack.enter_context(closing(EngineClient(self._engines, name))) for name in names
            ]
            decodes = [client for client in clients if client.endpoint.role == "decode"]
            self._prefill, self._decode, self._front = clients[0], decodes[0], clients[-1]
            # Behind a router any engine may have answered, so each one's rounding counts.
            self._plain = clients[: len(self._names)]
            self._counters = Counters(decodes, self._route.via_router)
            self._edges = edges = self._guess_edges()
            prompts = self.settings.workload.prompts
            given = TokenizedPrompts(prompts, self._prefill, edges.max_model_len, None)
            cases = (case for cases, _ in self.laps(edges, given) for case in cases)
            for case in itertools.islice(cases, self.settings.workload.requests):
                self._judge(case)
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

    def _judge(self, case: Case) -> None:
        ledger, tokens = self._ledger, case.tokens
        row = Answered(
            request=next(self.settings.numbers), label=case.label, prompt_tokens=len(tokens)
        )
        # References come first: a prompt that fails there too is no fault of the transfer.
        references = self._references(tokens)
        if ledger.engines_disagree and not self._has_calibrated:
            self._calibrate(max(len(tokens), 2))
        failure, errors = None, []
        try:
            for attempt in range(_TRIES):
                moved, logprobs = self._transfer(tokens)
                row.moved = moved if row.moved in ("not-checked", "pass") else row.moved
                errors.append(min(distance(logprobs, reference) for reference in references))
                if errors[-1] > ledger.limit and not attempt:
                    self._calibrate(len(tokens))
                if min(errors) <= ledger.limit and row.moved != "not-checked":
                    break
        except _LoadFailed as error:
            failure = error.message
        else:
            row.logprob_error = min(errors)
            if row.moved in ("pass", "not-checked"):
                row.outputs = ledger.judge_errors(errors)
            elif row.moved == "not-applicable":
                row.outputs = row.moved
        ledger.add(row, failure)
        self.settings.tell(self._route, row.request, len(tokens), case.label, row.finding or "ok")

    def _transfer(self, tokens: list[int]) -> tuple[Status, Logprobs]:
        """The request has a salt of its own, so that all that D did not compute came from P."""
        fields: dict[str, Any] = dict.fromkeys(("cache_salt", "request_id"), secrets.token_hex(8))
        before = self._counters.read()

        def ask(**more: Any) -> Completion:
            try:
                return self._front.complete(tokens, logprobs=_LOGPROBS, **fields, **more)
            except RequestFailed as error:
                # vLLM answers a failed load so. Other errors tell of overload, or of a proxy.
                if error.status == 500:
                    raise _LoadFailed(error.message) from None
                raise

        def decode_leg(ticket: dict[str, Any] | None) -> Completion:
            return ask(kv_transfer_params=for_counting(ticket, self._prefill, len(tokens)))

        if self._route.via_router:
            reply = ask()
        else:
            reply = hand_over(self._prefill, tokens, fields, decode_leg)
        # Behind a router, D reports P's count.
        if reply.cached_tokens is None or self._route.via_router:
            return self._counters.judge_since(before, [len(tokens)]), reply.first_logprobs
        block_size = max(self._counters.block_sizes)
        return judge_reply(reply.cached_tokens, len(tokens), block_size), reply.first_logprobs

    def _references(self, tokens: list[int]) -> list[Logprobs]:
        """Returns runs with no transfer. Their distances from each other are the noise."""

        def ask(engine: EngineClient, prompt: list[int], count: int, **more: Any) -> Logprobs:
            salt = secrets.token_hex(8)
            reply = engine.complete(prompt, count, logprobs=_LOGPROBS, cache_salt=salt, **more)
            if not reply.last_logprobs:
                raise EngineError(f"The {engine.endpoint.title} returns no logprobs.")
            return reply.last_logprobs

        runs = [ask(engine, tokens, 1) for engine in self._plain]
        if len(tokens) > 1:
            # As after a transfer, the last token then takes the decode kernels.
            runs.append(ask(self._decode, tokens[:-1], 2, allowed_token_ids=tokens[-1:]))
            own = distance(runs[self._plain.index(self._decode)], runs[-1])
            self._ledger.own_noise = max(self._ledger.own_noise, own)
        gaps = (distance(one, other) for one, other in itertools.combinations(runs, 2))
        self._ledger.noise = max(self._ledger.noise, *gaps)
        return runs

    def _calibrate(self, length: int) -> None:
        """This runs before the first alarm, so that none rests on the noise of a few prompts."""
        self._has_calibrated = True
        for _ in range(0 if self.failed else _CALIBRATION_PROMPTS):
            self._references(random_tokens(self._rng, length, self._edges.vocab_size))
