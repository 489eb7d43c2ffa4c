"""Takes a pair through the rounds of a soak: calm ones, cuts, kills of P and a rolling update."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from hybridkv.client.engine import EngineClient
from hybridkv.client.metrics import Metrics
from hybridkv.launch.across import PairAcross
from hybridkv.launch.other_weights import UpdatableModel
from hybridkv.roles import ENGINE_ROLES
from hybridkv_checks.soak.endings import FAILURES
from hybridkv_checks.soak.gauges import at_rest, read_metrics
from hybridkv_checks.soak.options import SoakOptions, longest_timer
from hybridkv_checks.soak.records import FaultImpact, Phase, Round, SoakRecord, Update
from hybridkv_checks.soak.references import (
    References,
    count_changed,
    renew_references,
    take_references,
)
from hybridkv_checks.soak.states import StateSampler
from hybridkv_checks.soak.traffic import Gate, RoundTraffic
from hybridkv_checks.soak.workload import Kind, Mix, SoakRequest

_POLL_SECONDS = 0.05
_GAUGE_SECONDS = 2.0
_REST_POLL_SECONDS = 0.3
_POLLS_PER_NUDGE = 5
# A pool of threads takes a moment to see that the load is over.
_QUIET_SECONDS = 1.0
# A calm round goes in waves of so many requests for each sender, and each begins with a squeeze.
_WAVE = 12
_SQUEEZE_SECONDS = 1.5
# P needs a moment after its leases have run out, to fill their blocks with other requests.
_CUT_MARGIN_SECONDS = 2.0
_HELD = 4
_FILLERS = 8
_MOST_MIXED = 1000
# More senders of the repeated prompts would evict them from D's small pool.
_REPEATERS = 2
_REPEATS = 12
_ENOUGH_WRONG = 20
_ENOUGH_ERRORS_IN_A_ROW = 100


class Enough(Exception):
    """More load would only repeat what has been found."""


class Rounds:
    _references: References

    def __init__(
        self,
        pair: PairAcross,
        model: UpdatableModel | None,
        options: SoakOptions,
        record: SoakRecord,
        lock: threading.Lock,
        progress: Callable[[str], None],
    ) -> None:
        self._pair, self._options, self._record = pair, options, record
        self._model, self._lock, self._progress = model, lock, progress
        self._update = Update()
        self._timer = longest_timer(pair.plan)
        self._cut_seconds = self._timer + _CUT_MARGIN_SECONDS
        self._patience = options.patience + self._timer
        with closing(StateSampler(pair, self._patience)) as states:
            edges = states.audit.edges
            sizes = max(edges.block_sizes), edges.max_model_len, edges.vocab_size
            self._mix = Mix(*sizes, options.seed)
            self._longest = max((case.tokens for case in self._mix.cases), key=len)
            for role in ENGINE_ROLES:
                states.warm_up(role, self._longest)
        self._mixed = self._mix.mixed()
        self._open = ExitStack()
        self._lost: dict[tuple[str, int], int] = {}

    def run(self) -> None:
        self._progress(f"taking references for {len(self._mix.cases)} prompts")
        self._references = take_references(self._pair, self._mix, self._patience)
        self._record.witness = self._references.witness
        phases = self._options.phases
        steps: dict[Phase, Callable[[Round], None]] = {
            "calm": self._calm,
            "cut": self._cut,
            "kill": self._kill,
            "update-decode": self._update_decode,
            "mixed": self._mixed_weights,
            "update-prefill": self._update_prefill,
            "updated": self._updated,
        }
        for number, phase in enumerate(phases, 1):
            record, began = Round(phase=phase), time.monotonic()
            with self._lock:
                self._record.rounds.append(record)
            try:
                with self._open:
                    steps[phase](record)
            finally:
                record.seconds = round(time.monotonic() - began, 1)
                with self._lock:
                    tally = ", ".join(f"{n:,} {outcome}" for outcome, n in record.outcomes.items())
                self._progress(f"round {number} of {len(phases)}, {phase}: {tally}")

    def _states(self) -> StateSampler:
        return self._open.enter_context(closing(StateSampler(self._pair, self._patience)))

    def _traffic(self, record: Round, timeout: float) -> RoundTraffic:
        """Its senders stop when the round ends, however that ends."""
        traffic = RoundTraffic(
            self._pair, self._references, self._states(), record, self._lock, timeout
        )
        return self._open.enter_context(closing(traffic))

    def _calm(self, record: Round) -> None:
        link = self._pair.link
        before, sent = self._counters(), link.bytes_sent(link.prefill)
        traffic = self._traffic(record, self._patience)
        total, senders = self._options.calm_round, self._options.concurrency
        waves = max(total // (_WAVE * senders), 1)
        for wave in range(waves):
            size = (total + wave) // waves
            # All at once they fit D's pool as they come, and not when they have grown.
            squeezed = min(senders, size // 3)
            # P may have no room for them all, and the first one's lease is running.
            seconds = min(_SQUEEZE_SECONDS, self._timer / 3)
            self._hold(traffic, "growing", squeezed, seconds).opened.set()
            self._drain(traffic, record)
            traffic.send(itertools.islice(self._mixed, size - squeezed), senders)
            self._drain(traffic, record)
        # Open connections would count among the engines' descriptors.
        self._open.close()
        record.counters = {key: count - before[key] for key, count in self._counters().items()}
        record.link_bytes = link.bytes_sent(link.prefill) - sent
        self._rest(record)

    def _drain(self, traffic: RoundTraffic, record: Round) -> None:
        peaks = record.peak_blocks
        while True:
            for role in ENGINE_ROLES:
                peaks[role] = max(peaks.get(role, 0), self._metrics(role).blocks_held or 0)
            pause = _GAUGE_SECONDS if all(peaks.values()) else _POLL_SECONDS
            is_idle = self._wait(lambda: traffic.is_idle, pause)
            if record.outcomes.get("hung"):
                raise Enough("The run was ended at a request that hung with no fault under way.")
            wrong = record.outcomes.get("wrong", 0) + record.states_differing
            if wrong + record.states_changed >= _ENOUGH_WRONG:
                raise Enough(f"The run was ended after {_ENOUGH_WRONG} wrong results in a round.")
            if traffic.errors_in_a_row >= _ENOUGH_ERRORS_IN_A_ROW:
                raise Enough(f"The run was ended after {_ENOUGH_ERRORS_IN_A_ROW} errors in a row.")
            if is_idle:
                return

    def _cut(self, record: Round) -> None:
        blow, link = FaultImpact(), self._pair.link
        record.blow = blow
        # TCP backs off during the cut, and may take as long again to notice the heal.
        traffic = self._traffic(record, self._patience + 2 * self._cut_seconds)
        stop = self._under_load(traffic, record)
        gate = self._hold(traffic, "held", _HELD, self._patience)
        gate.strikes_after = self._timer / 2
        self._expose(blow, gate)
        link.cut()
        gate.opened.set()
        # Whoever still reads a block after its lease is over gets another request's state.
        stop_filling = traffic.send(self._of_kind("prefill-only"), 2)
        self._wait(lambda: False, self._cut_seconds)
        blow.packets_dropped = link.packets_dropped()
        link.heal()
        stop.set()
        stop_filling.set()
        self._recover(traffic, record, blow)

    def _kill(self, record: Round) -> None:
        blow = record.blow = FaultImpact()
        traffic = self._traffic(record, self._patience)
        stop = self._under_load(traffic, record)
        while_dead = self._hold(traffic, "held", _HELD, self._patience)
        after_restart = self._hold(traffic, "held", _HELD, self._patience)
        self._expose(blow, while_dead, after_restart)
        traffic.down = "prefill"
        self._pair.kill("prefill")
        stop.set()
        while_dead.opened.set()
        self._progress("prefill: killed")
        self._pair.start("prefill")
        traffic.down = None
        traffic.states = self._states()
        traffic.states.warm_up("prefill", self._longest)
        # The new P has other state in the blocks that the old one promised.
        traffic.send(self._of_kind("prefill-only", _FILLERS), _FILLERS)
        self._wait(lambda: record.kinds.get("prefill-only") == _FILLERS, self._patience)
        after_restart.opened.set()
        self._recover(traffic, record, blow)

    def _update_decode(self, record: Round) -> None:
        assert self._model is not None
        self._record.update = self._update
        self._model.update()
        traffic = self._traffic(record, self._patience)
        stop = self._under_load(traffic, record)
        for role in ENGINE_ROLES:
            self._pair.prepare(role)
        self._restart("decode", traffic, stop)
        old, new = self._references, renew_references(self._pair, self._references, self._patience)
        self._references = new
        self._update.references = len(new.answers)
        self._update.references_changed = count_changed(old, new)

    def _mixed_weights(self, record: Round) -> None:
        """No request is audited, as the probe would only say that the weights differ."""
        traffic = self._traffic(record, self._patience)
        requests = itertools.islice(self._mixed, min(self._options.calm_round, _MOST_MIXED))
        traffic.send((replace(it, watched=False) for it in requests), self._options.concurrency)
        # Wrong answers do not end this round, since the later ones show whether they last.
        self._wait(lambda: traffic.is_idle or "hung" in record.outcomes, math.inf)
        if "hung" in record.outcomes:
            raise Enough("The run was ended at a request that hung during the update.")
        self._open.close()
        # This P has outlived a D, and has held state that the next D could not use.
        self._rest(record, ["prefill"])

    def _update_prefill(self, record: Round) -> None:
        """The last prompts that D gets from the old P are those that `_updated` repeats."""
        traffic = self._traffic(record, self._patience)
        requests = itertools.chain.from_iterable(iter(self._mix.repeated, None))
        stop = traffic.send(requests, _REPEATERS)
        self._wait(lambda: record.requests >= _REPEATS, self._patience)
        self._restart("prefill", traffic, stop)

    def _updated(self, record: Round) -> None:
        def tokens_hit() -> int:
            return self._metrics("decode").counters["tokens_hit"]

        blow = record.blow = FaultImpact()
        traffic, before = self._traffic(record, self._patience), tokens_hit()
        traffic.send(iter(self._mix.repeated()), 1)
        self._wait(lambda: traffic.is_idle, math.inf)
        # A reply can come a moment before it is counted.
        self._wait(lambda: tokens_hit() > before, _QUIET_SECONDS)
        self._update.tokens_hit = tokens_hit() - before
        self._recover(traffic, record, blow)

    def _restart(self, role: str, traffic: RoundTraffic, stop: threading.Event) -> None:
        traffic.down = role
        self._pair.kill(role)
        stop.set()
        self._progress(f"{role}: killed, to start on other weights")
        # No request may reach the new engine while its answer is still held to the old weights.
        self._wait(lambda: traffic.is_idle, math.inf)
        self._pair.start(role)

    def _under_load(self, traffic: RoundTraffic, record: Round) -> threading.Event:
        stop = traffic.send(self._mixed, self._options.concurrency)
        self._wait(lambda: record.requests >= self._options.concurrency, self._patience)
        return stop

    def _hold(self, traffic: RoundTraffic, kind: Kind, count: int, seconds: float) -> Gate:
        gate = Gate()
        for _ in range(count):
            traffic.send(self._of_kind(kind, 1), 1, gate)
        self._wait(lambda: len(gate.arrived) == count, seconds)
        return gate

    def _expose(self, blow: FaultImpact, *gates: Gate) -> None:
        for gate in gates:
            gate.exposed = list(gate.arrived)
        if all(gate.exposed for gate in gates):
            blow.held = sum(len(gate.exposed) for gate in gates)

    def _recover(self, traffic: RoundTraffic, record: Round, blow: FaultImpact) -> None:
        """Tries transfers until the probe sees one arrive, then waits for the stragglers."""
        began, tries = time.monotonic(), Round(phase=record.phase)
        trial = self._traffic(tries, self._patience)
        stop = trial.send(self._of_kind("fresh", watched=True), 1)
        try:
            if self._wait(lambda: tries.states_compared > 0, self._patience):
                blow.recovery_seconds = round(time.monotonic() - began, 1)
            else:
                blow.gave_up = True
            stop.set()
            # Every request has a time-out, so this ends.
            self._wait(lambda: traffic.is_idle and (trial.is_idle or blow.gave_up), math.inf)
        finally:
            with self._lock:
                record.absorb(tries)
        if blow.gave_up:
            raise Enough("The run was ended because transfers did not work again.")

    def _rest(self, record: Round, roles: Sequence[str] = ENGINE_ROLES) -> None:
        """Waits for the blocks to come back, all but those that an earlier rest found lost."""
        self._wait(lambda: False, _QUIET_SECONDS)
        for role in roles:
            deadline = time.monotonic() + self._patience
            life = role, self._pair.starts[role]
            for poll in itertools.count(1):
                held = self._metrics(role).blocks_held
                if (held or 0) <= self._lost.get(life, 0) or time.monotonic() > deadline:
                    break
                if poll % _POLLS_PER_NUDGE == 0:
                    self._nudge(role)
                self._wait(lambda: False, _REST_POLL_SECONDS)
            self._lost[life] = max(held or 0, 0)
            record.rest[role] = at_rest(self._pair, role, held)

    def _nudge(self, role: str) -> None:
        """An idle engine takes no step, so it neither frees blocks nor updates its metrics."""
        with closing(EngineClient(self._pair, role, self._patience)) as engine, suppress(*FAILURES):
            engine.complete(self._mix.cases[0].tokens)

    def _of_kind(
        self, kind: Kind, count: int | None = None, *, watched: bool = False
    ) -> Iterator[SoakRequest]:
        return itertools.islice(iter(lambda: self._mix.one(kind, watched=watched), None), count)

    def _metrics(self, role: str) -> Metrics:
        return read_metrics(self._pair, role, self._patience)

    def _counters(self) -> dict[str, int]:
        return {
            f"{role}_{name}": count
            for role in ENGINE_ROLES
            for name, count in self._metrics(role).counters.items()
        }

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            self._pair.raise_if_dead()
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
