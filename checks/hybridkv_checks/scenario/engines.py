"""Connects to a deployment's probes, and runs references: watched requests with no transfer."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hybridkv.client.completion import Token
from hybridkv.client.engine import EngineClient, RequestFailed
from hybridkv.client.images import Image
from hybridkv.client.probe import ProbeClient, Trace
from hybridkv.errors import EngineError
from hybridkv.launch import Deployment
from hybridkv.probe.capture.watch import Stage, Watch
from hybridkv.roles import ENGINE_ROLES
from hybridkv.state import Snapshot
from hybridkv_checks.compare.paths import block_sizes
from hybridkv_checks.scenario.records import Edges, Request
from hybridkv_checks.scenario.replicas import Replicas
from hybridkv_checks.scenario.runner import Way, predict


@dataclass(frozen=True)
class Run:
    """Describes one request on one engine."""

    role: str
    trace: Trace
    failure: RequestFailed | None = None
    refusal: str | None = None

    def snapshot(self, stage: Stage) -> Snapshot:
        if stage in self.trace.snapshots:
            return self.trace.snapshots[stage]
        raise self.failure or EngineError(f"The probe on {self.role} saw no {stage} state.")


class Ending(NamedTuple):
    """Holds what a reference made of an answer."""

    predicted: list[Token]
    final: Snapshot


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
    rank = probe.model
    tokenwise = [part.placement for part in rank.parts if not part.is_recurrent]
    return {
        "block_sizes": sorted({p.block_size for p in tokenwise if p}),
        "prefix_caching": rank.engine.prefix_caching,
        "async_scheduling": rank.engine.async_scheduling,
        "replicas": len(probe.replicas),
        "draft_tokens": rank.engine.draft_tokens,
    }


def edges_of(probes: Sequence[ProbeClient]) -> Edges:
    """The first of the probes must be a prefill engine's."""
    ranks, engines = [rank for p in probes for rank in p.ranks], [p.facts for p in probes]
    return Edges(
        block_sizes=frozenset(set().union(*map(block_sizes, ranks)) or {16}),
        windows=frozenset(part.window for rank in ranks for part in rank.parts if part.window),
        chunk=engines[0].max_batched_tokens,
        max_model_len=min(engine.max_model_len for engine in engines),
        vocab_size=engines[0].vocab_size,
        draft_counts=frozenset(engine.draft_tokens for engine in engines if engine.draft_tokens),
    )


def refusal(decode: ProbeClient, trace: Trace, request_id: str) -> str | None:
    """Returns the connector's reason, if D's log has one."""
    load = None if trace.load_failed else trace.load
    # The bundled connector takes some loads back after vLLM has heard that they are done.
    loaded = load and (trace.first_query or 0) > load.local_hit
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
        prefill, decode = (probe.model for probe in self.probes.values())
        self.rounds_otherwise = prefill.arithmetic != decode.arithmetic
        """P and D differ in TP, in device or in kernels."""
        self.request = Request("", [])
        """References run under its adapter, and with those of its images that their tokens have."""
        self.is_data_parallel = bool(self._replicas)
        self.has_recurrent_state = any(part.is_recurrent for part in decode.parts)
        self.edges = edges_of([*self.probes.values()])

    def way(self, replicas: Replicas) -> Way:
        return Way(self._engine("prefill", replicas), self._engine("decode", replicas))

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

    def prefill_afresh(self, way: Replicas, tokens: list[int], cuts: Sequence[int]) -> Run:
        """Returns P's state at the end of `tokens`, with nothing taken from a cache."""
        if (stop := len(self._uncut(tokens))) == len(tokens):
            return self._afresh("prefill", way, tokens, ("prefilled",), cuts=tuple(cuts))
        run = self.replay("prefill", way, self._uncut(tokens), cuts, range(len(tokens), stop))
        steps = [step for step in run.trace.steps if step.start < len(tokens)]
        snapshots: dict[Stage, Snapshot] = {"prefilled": run.snapshot("resumed")}
        return Run("prefill", replace(run.trace, steps=steps, snapshots=snapshots))

    def replay(
        self, role: str, way: Replicas, tokens: list[int], cuts: Sequence[int], step: range
    ) -> Run:
        """Returns an engine's state before and after `step`, with no transfer and no cache."""
        earlier = [cut for cut in self._allowed(role, tokens, cuts) if cut < step.start]
        run = self._afresh(
            role,
            way,
            self._uncut(tokens[: step.stop]),
            ("resumed", "stepped"),
            cuts=(*earlier, step.start, step.stop),
            resume_at=step.start,
            step_to=step.stop,
        )
        steps = [one for one in run.trace.steps if one.start < step.stop]
        return Run(role, replace(run.trace, steps=steps))

    def finish(
        self,
        role: str,
        way: Replicas,
        tokens: list[int],
        start: int,
        end: int,
        cuts: Sequence[int] = (),
    ) -> Ending:
        """Computes a prompt of `start` tokens and its answer, with no transfer and no cache.

        The final state is that after `end` tokens.
        """
        tag = secrets.token_hex(8)
        cuts = self._allowed(role, tokens, cuts)
        plan = {"cuts": (*cuts, end), "step_to": end, "answer_from": start - 1}
        watch = self._watch(role, tag, tokens, ("finished",), **plan)
        predicted = predict(self._engine(role, way), tokens, start, **watch)
        return Ending(predicted, Run(role, self.probes[role].trace(tag)).snapshot("finished"))

    def _engine(self, role: str, way: Replicas) -> EngineClient:
        return self._replicas.get((role, way[role == "decode"]), self.probes[role].engine)

    def _afresh(
        self, role: str, way: Replicas, tokens: list[int], stages: tuple[Stage, ...], **plan: Any
    ) -> Run:
        tag = secrets.token_hex(8)
        watch = self._watch(role, tag, tokens, stages, **plan)
        self._engine(role, way).complete(tokens, cache_salt=tag, **watch)
        return Run(role, self.probes[role].trace(tag))

    def _images_in(self, tokens: list[int]) -> list[Image]:
        return [image for image in self.request.images if image.is_in(tokens)]

    def _uncut(self, tokens: list[int]) -> list[int]:
        """No request can hold a part of an image, so a reference runs on to that image's end."""
        for image in self._images_in(tokens):
            if len(tokens) < image.stop:
                return [*tokens[: image.start], *image.form.tokens]
        return tokens

    def _allowed(self, role: str, tokens: list[int], cuts: Sequence[int]) -> list[int]:
        """A cut in an image that must be computed whole would pass its damage off as noise."""
        support = self.probes[role].facts.images
        whole = self._images_in(tokens) if support and support.is_whole else []
        return [cut for cut in cuts if not any(cut in image.content[1:] for image in whole)]

    def _watch(
        self, role: str, tag: str, tokens: list[int], stages: tuple[Stage, ...], **plan: Any
    ) -> dict[str, Any]:
        probe = self.probes[role]
        self._scopes[-1][role].append(tag)
        budget = self._memory_budget // len(probe.ranks)
        fields = probe.arguments(Watch(tag=tag, stages=stages, memory_budget=budget, **plan))
        # Under a new name an image is encoded afresh, whatever the encoder's cache holds.
        images = [replace(one, uuid=f"{tag}-{one.seed}") for one in self._images_in(tokens)]
        fields["images"] = images
        return fields | {"model": self.request.adapter} if self.request.adapter else fields
