"""Tells whether a violation is one of vLLM's known bugs, from what the trace says of a request."""

from dataclasses import replace

from hybridkv.compat.known_bugs import Match, PairFacts, RequestFacts, matches
from hybridkv.probe.tables.records import Forward, Schedule
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.where import Where


class KnownBugFinder:
    """Follows one engine. A bug explains only the steps of one request that it can spoil."""

    def __init__(self, pair: PairFacts) -> None:
        self._pair = pair
        self._loaded: set[str] = set()
        # For each request, this has the token at which that step begins, and the facts for it.
        self._suspects: dict[str, tuple[int, PairFacts]] = {}
        self._short_starts: set[str] = set()

    def follow_schedule(self, step: Schedule) -> None:
        for request in step.released:
            self._loaded.discard(request)
            self._suspects.pop(request, None)
            self._short_starts.discard(request)
        self._loaded.update(request for request, _, loaded in step.admitted if loaded)

    def follow_forward(self, forward: Forward) -> None:
        for row in forward.fresh:
            request, start = forward.requests[row], forward.starts[row]
            # What a load brings was P's first step, if it is one token.
            if (start if request in self._loaded else forward.stops[row]) == 1:
                self._short_starts.add(request)
            if request in self._loaded:
                self._loaded.remove(request)
                # After a whole load, D computes only the prompt's last token.
                facts = RequestFacts(prompt_tokens=start + 1)
                self._suspects[request] = start, replace(self._pair, request=facts)
            elif start == 0 and forward.kept and forward.kept[row] == 1 < forward.stops[row]:
                # No connector had a part in this request, so none of their bugs can explain it.
                facts = RequestFacts(prompt_tokens=1, padded=True)
                self._suspects[request] = 1, replace(self._pair, request=facts, connectors=())

    def explain(self, code: Code, where: Where) -> Match | None:
        request = str(where.get("request"))
        start, facts = self._suspects.get(request, (None, None))
        if code == "output-not-finite" and request in self._short_starts:
            # Poison that a request has started from stays in its state to its end.
            started = RequestFacts(prompt_tokens=1, short_start=True)
            facts = replace(self._pair, request=started, connectors=())
        elif facts is None or where.get("queries", [None])[0] != start:
            return None
        return next((match for match in matches(facts) if match.bug.shows_as(code)), None)
