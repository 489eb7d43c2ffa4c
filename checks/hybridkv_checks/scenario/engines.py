"""Runs watched requests on a pair: through the connector, or afresh on one engine."""

import itertools
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from hybridkv.client.engine import Completion, EngineClient, RequestFailed
from hybridkv.client.handoff import hand_over
from hybridkv.client.probe import ProbeClient, Trace
from hybridkv.errors import EngineError
from hybridkv.launch import Deployment
from hybridkv.probe.capture.watch import Stage, Watch
from hybridkv.roles import ENGINE_ROLES
from hybridkv.state import Snapshot
from hybridkv_checks.compare.coverage import Coverage
from hybridkv_checks.compare.tolerance import is_quantized
from hybridkv_checks.scenario.replicas import Replicas
from hybridkv_checks.scenario.workload import Edges

# D decodes a little, so that under load one request ends while another one's state arrives.
_NEW_TOKENS = 4
_LOGPROBS = 5


@dataclass(frozen=True)
class Run:
    """Describes one request on one engine."""

    role: str
    trace: Trace
    completion: Completion | None = None
    failure: RequestFailed | None = None
    refusal: str | None = None

    def snapshot(self, stage: Stage) -> Snapshot:
        if stage in self.trace.snapshots:
            return self.trace.snapshots[stage]
        raise self.failure or EngineError(f"The probe on {self.role} saw no {stage} state.")


@dataclass(frozen=True)
class Sent:
    """Describes a request that went to P and then to D. Its captures are still inside them."""

    tag: str
    completion: Completion | None
    failure: RequestFailed | None


class Probes:
    """Holds one connection to each engine's probe, made at first use and shared by its routes."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self._probes: dict[str, ProbeClient] = {}
        self._clients: dict[tuple[str, int | None], EngineClient] = {}

    def __getitem__(self, name: str) -> ProbeClient:
        token = self.deployment.required_token()
        if name not in self._probes:
            self._probes[name] = ProbeClient(self.client(name), token)
        return self._probes[name]

    def client(self, name: str, replica: int | None = None) -> EngineClient:
        if (name, replica) not in self._clients:
            self._clients[name, replica] = EngineClient(self.deployment, name, replica=replica)
        return self._clients[name, replica]

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def settings(self) -> dict[str, dict[str, Any]]:
        """Returns the settings of each engine that has been reached."""
        return {name: _settings(probe) for name, probe in self._probes.items()}


def _settings(probe: ProbeClient) -> dict[str, Any]:
    rank = probe.ranks[0]
    tokenwise = [part.placement for part in rank.parts if not part.is_recurrent]
    return {
        "block_sizes": sorted({p.block_size for p in tokenwise if p}),
        "prefix_caching": rank.prefix_caching,
        "async_scheduling": rank.async_scheduling,
        "replicas": len(probe.replicas),
        "draft_tokens": rank.draft_tokens,
    }


def edges_of(probes: Sequence[ProbeClient]) -> Edges:
    """The first of the probes must be a prefill engine's."""
    ranks = [rank for probe in probes for rank in probe.ranks]
    parts = [part for rank in ranks for part in rank.parts]
    max_model_len = min(rank.max_model_len for rank in ranks)
    sizes = {part.placement.block_size for part in parts if part.placement}
    return Edges(
        # Without prefix caching, a state's "block" is the whole context.
        block_sizes=frozenset({size for size in sizes if size < max_model_len} or {16}),
        windows=frozenset(part.window for part in parts if part.window),
        chunk=ranks[0].max_batched_tokens,
        max_model_len=max_model_len,
        vocab_size=ranks[0].vocab_size,
        draft_counts=frozenset(rank.draft_tokens for rank in ranks if rank.draft_tokens),
    )


def budget_share(probes: Iterable[ProbeClient], memory_budget: int, tokens: int) -> float:
    """At most this much of the memory budget goes to one capture of so many tokens."""
    most = max(
        (rank.bytes_per_token * tokens + rank.recurrent_bytes) * len(probe.ranks)
        for probe in probes
        for rank in probe.ranks
    )
    return most / memory_budget


def may_have_padded(prefill: ProbeClient, trace: Trace) -> bool:
    """vLLM pads a lone token with drafts where it joins a batch that decodes."""
    rank, last = prefill.ranks[0], trace.steps[-1]
    return bool(rank.draft_tokens and rank.recurrent_bytes) and last.stop == 1 and not last.alone


def refusal(decode: ProbeClient, trace: Trace, request_id: str) -> str | None:
    """Returns the connector's reason, if D's log has one."""
    loaded = trace.load and trace.steps and not trace.load_failed
    # Reading the log takes long, and with all but the last token cached nothing was needed.
    if loaded or (trace.steps and trace.reported_hit >= trace.prompt_tokens - 1):
        return None
    return decode.engine.load_refusal(request_id)


class Engines:
    """Holds one prefill and one decode engine of a deployment, each by its role."""

    def __init__(self, probes: Probes, memory_budget: int, names: Sequence[str]) -> None:
        self._memory_budget = memory_budget
        self.probes = {role: probes[name] for role, name in zip(ENGINE_ROLES, names, strict=True)}
        self._replicas = {
            (role, replica): probes.client(probe.engine.name, replica)
            for role, probe in self.probes.items()
            for replica in probe.replicas
            if len(probe.replicas) > 1
        }
        self._scopes: list[dict[str, list[str]]] = []
        ranks = [rank for probe in self.probes.values() for rank in probe.ranks]
        parts = [part for rank in ranks for part in rank.parts]
        self.coverage = Coverage.of(ranks)
        self.first_layer = parts[0].layer if parts else ""
        self.dtypes = {part.dtype for part in parts}
        plain = itertools.takewhile(lambda part: not is_quantized(part.dtype), ranks[0].parts)
        self.before_quantized = {part.layer for part in plain}
        self.has_experts = any(rank.has_experts for rank in ranks)
        self.is_data_parallel = bool(self._replicas)
        self.has_recurrent_state = any(part.is_recurrent for part in parts)
        self.edges = edges_of([*self.probes.values()])

    def budget_share(self, tokens: int) -> float:
        return budget_share(self.probes.values(), self._memory_budget, tokens)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """The captures of the requests that are made inside last until its end."""
        self._scopes.append(defaultdict(list))
        try:
            yield
        finally:
            for role, tags in self._scopes.pop().items():
                with suppress(EngineError):  # A dead engine holds nothing.
                    self.probes[role].release(tags)

    def transfer(self, tokens: list[int], salt: str, way: Replicas) -> Sent:
        """Several threads may call this at once."""
        tag = secrets.token_hex(8)
        new_tokens = min(_NEW_TOKENS, self.edges.max_model_len - len(tokens))
        watch = self._watch("decode", tag, ("arrived", "resumed", "stepped"))

        def decode_leg(ticket: dict[str, Any] | None) -> Sent:
            fields = {"cache_salt": salt, "kv_transfer_params": ticket, **watch}
            return self._complete(self._engine("decode", way), tag, tokens, new_tokens, **fields)

        fields: dict[str, Any] = {"cache_salt": salt, "request_id": tag}
        fields |= self._watch("prefill", tag, ("prefilled",))
        return hand_over(self._engine("prefill", way), tokens, fields, decode_leg)

    def collect(self, role: str, sent: Sent) -> Run:
        trace = self.probes[role].trace(sent.tag)
        if role == "prefill":
            return Run(role, trace)
        reason = refusal(self.probes[role], trace, sent.tag)
        return Run(role, trace, sent.completion, sent.failure, reason)

    def prefill_afresh(self, way: Replicas, tokens: list[int], cuts: Sequence[int]) -> Run:
        """Returns P's state at the end of `tokens`, with nothing taken from a cache."""
        return self._afresh("prefill", way, tokens, ("prefilled",), cuts=tuple(cuts))

    def replay(
        self, role: str, way: Replicas, tokens: list[int], cuts: Sequence[int], step: range
    ) -> Run:
        """Returns an engine's state before and after `step`, with no transfer and no cache."""
        return self._afresh(
            role,
            way,
            tokens[: step.stop],
            ("resumed", "stepped"),
            cuts=(*(cut for cut in cuts if cut < step.start), step.start),
            resume_at=step.start,
            step_to=step.stop,
        )

    def _engine(self, role: str, way: Replicas) -> EngineClient:
        return self._replicas.get((role, way[role == "decode"]), self.probes[role].engine)

    def _afresh(
        self, role: str, way: Replicas, tokens: list[int], stages: tuple[Stage, ...], **plan: Any
    ) -> Run:
        tag = secrets.token_hex(8)
        watch = self._watch(role, tag, stages, **plan)
        sent = self._complete(self._engine(role, way), tag, tokens, 1, cache_salt=tag, **watch)
        return Run(role, self.probes[role].trace(tag), sent.completion, sent.failure)

    def _complete(
        self, engine: EngineClient, tag: str, tokens: list[int], new_tokens: int, **fields: Any
    ) -> Sent:
        """A failed request is evidence too: NaN logprobs, for one, come back as an HTTP error."""
        fields = {**fields, "request_id": tag}
        try:
            return Sent(
                tag, engine.complete(tokens, new_tokens, logprobs=_LOGPROBS, **fields), None
            )
        except RequestFailed as failure:
            return Sent(tag, None, failure)

    def _watch(self, role: str, tag: str, stages: tuple[Stage, ...], **plan: Any) -> dict[str, Any]:
        probe = self.probes[role]
        self._scopes[-1][role].append(tag)
        budget = self._memory_budget // len(probe.ranks)
        return probe.arguments(Watch(tag=tag, stages=stages, memory_budget=budget, **plan))
