"""Chooses the engines for a scan's conversations, and keeps what came of them."""

import itertools
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import xxhash

from hybridkv.client.engine import RequestFailed
from hybridkv.roles import role_of
from hybridkv_checks.scenario.engines import Probes
from hybridkv_checks.scenario.records import Conversation, Request, Round
from hybridkv_checks.scenario.runner import ABORT_MARK, Way, run_round
from hybridkv_checks.tables.resume import HitComparer


class Traffic:
    """Sends one round at a time. Another thread may read `requests` meanwhile."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self.hits = HitComparer(probes)
        self.failures: list[RequestFailed] = []
        self._tags: list[str] = []
        self._answers: list[list[int] | None] = []
        self.mark = f"scan-{secrets.token_hex(6)}-"
        """This is in the id of each of its requests, and of nobody else's."""
        self.abort_mark = self.mark + ABORT_MARK

    @property
    def requests(self) -> int:
        return len(self._tags)

    def send(self, round_: Round, *, on_one_replica: bool = False) -> None:
        """Otherwise conversations take turns over the engines and their replicas."""
        ways = self._ways()
        next_way = itertools.cycle(ways[:1] if on_one_replica else ways).__next__

        def way_of(conversation: Conversation) -> Way:
            way = next_way()
            self.hits.consider(conversation, way)
            return way

        def fields(request: Request, tag: str) -> Mapping[str, Any]:
            self._tags.append(tag)
            # NaN in a logprob would fail the request, where the scan has a finding for it.
            return {"logprobs": None, **self.hits.fields(request, tag)}

        salted = replace(round_, salt=secrets.token_hex(8))
        try:
            all_sent = run_round(salted, way_of, fields, mark=self.mark)
        except RequestFailed as failure:
            self.failures.append(failure)
            self._answers.append(None)
            return
        self.hits.note(all_sent)
        for sent in all_sent:
            if sent.failure:
                self.failures.append(sent.failure)
                self._answers.append(None)
            # Where a connector loads within the step, nothing aborts it and there is an answer.
            elif sent.completion and not sent.request.aborted_in_load:
                self._answers.append(sent.completion.token_ids)

    def digest(self) -> str:
        """Hashes the greedy answers so far."""
        return xxhash.xxh3_64_hexdigest(repr(self._answers).encode())

    def _ways(self) -> list[Way]:
        probes, names = self._probes, self._probes.deployment.names()
        engines = [
            probes.client(name, replica if len(probes[name].replicas) > 1 else None)
            for name in names
            for replica in probes[name].replicas
        ]
        prefills, decodes = (
            [engine for engine in engines if role_of(engine.name) == role]
            for role in ("prefill", "decode")
        )
        if not prefills:
            return [Way(None, decode) for decode in decodes]
        return [Way(prefill, decode) for decode in decodes for prefill in prefills]
