"""Chooses requests in the scheduler. It only reads them."""

import hashlib
import math
import re
import secrets
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from blake3 import blake3

from hybridkv.probe.capture.watch import Watch, watch_of
from hybridkv.probe.samples.calls import MAX_HELD, Poll, Sample, SampleUpdate, Stand

# What NixlConnector, the bundled connector and MooncakeConnector name a transfer by.
_REQUEST_LINK = "remote_request_id"
_LINKS = (_REQUEST_LINK, "remote_lease", "transfer_id")
_SIBLING_PREFIX = re.compile(r"^\d+_")
_ENGINE_SUFFIX = re.compile(r"-[0-9a-f]{8}$")


class Sampler:
    def __init__(self, order: Poll) -> None:
        self.order = order
        self._secret = hashlib.sha256(order.key.encode()).digest()
        self._deadline = -math.inf
        self._held: dict[str, str] = {}
        """The request id of each held sample, by the sample's id."""
        self._running: dict[str, Sample] = {}
        self._answering: dict[str, Sample] = {}
        """The samples that D has begun, and that have not ended, by their request's id."""
        self._ended: dict[str, bool] = {}
        self._changed: dict[str, Sample] = {}
        self._loading_since: dict[str, float] = {}
        self._requests = self._passed_over = 0

    @property
    def lapsed(self) -> bool:
        return time.monotonic() > self._deadline

    def renew(self, order: Poll, replica: int) -> SampleUpdate:
        is_fresh = self.lapsed
        self.order, self._deadline = order, time.monotonic() + order.lease_seconds
        for sample_id in order.release:
            request_id = self._held.pop(sample_id, "")
            self._changed.pop(sample_id, None)
            self._ended.pop(sample_id, None)
            if (answering := self._answering.get(request_id)) and answering.id == sample_id:
                del self._answering[request_id]
            if (running := self._running.get(request_id)) and running.id == sample_id:
                del self._running[request_id]
                self._loading_since.pop(request_id, None)
        for request_id in self._loading_since:
            self._time_load(request_id)
        if order.wants_all_lives:
            self.report_early(sample.id for sample in self._answering.values())
        news = SampleUpdate(
            replica=replica,
            requests=self._requests,
            passed_over=self._passed_over,
            is_fresh=is_fresh,
            samples=list(self._changed.values()),
            ended=self._ended,
            ranks=[],
        )
        self._changed, self._ended, self._requests, self._passed_over = {}, {}, 0, 0
        return news

    def report_early(self, sample_ids: Iterable[str]) -> None:
        """The next update has these samples' lives so far, though their requests run on."""
        for sample_id in sample_ids:
            if self._held.get(sample_id) in self._answering:
                self._ended.setdefault(sample_id, False)

    def consider(self, request: Any) -> None:
        """Call before the connector sees the request: on P it cuts the prompt."""
        params = request.kv_transfer_params
        params = params if isinstance(params, dict) else {}
        is_ours = watch_of(request.sampling_params) is not None
        if is_ours or request.resumable or self._sample_of(request.request_id):
            return
        if self.order.role == "prefill" and not params.get("do_remote_decode"):
            return
        self._requests += 1
        prompt = self._hash_prompt(request)
        if int(prompt[:12], 16) >= self.order.share * 16**12:
            return
        if len(self._held) >= MAX_HELD:
            self._passed_over += 1
            return
        sample = Sample(
            id=secrets.token_hex(8),
            prompt=prompt,
            name=self._hash(_ENGINE_SUFFIX.sub("", request.request_id)),
            family=self._hash(_SIBLING_PREFIX.sub("", request.request_id)),
            links=[],
            may_load=not request.skip_reading_external_kv,
        )
        self._note_transfer(sample, params)
        self._held[sample.id] = request.request_id
        self._running[request.request_id] = self._changed[sample.id] = sample

    def watch_for(self, request_id: str) -> Watch | None:
        if (sample := self._sample_of(request_id)) is None:
            return None
        return Watch(
            tag=sample.id,
            stages=("prefilled",) if self.order.role == "prefill" else ("resumed",),
            history=True,
            memory_budget=self.order.memory_budget,
            owner=self.order.key,
            keep_seconds=self.order.lease_seconds,
            sampled=True,
        )

    def scheduled(self, request_ids: Iterable[str]) -> dict[str, Watch]:
        """The watches of the sampled requests that begin, or begin again, in this step."""
        watches = {one: watch for one in request_ids if (watch := self.watch_for(one))}
        if self.order.role == "decode":
            for request_id in watches.keys() & self._running.keys():
                self._answering[request_id] = self._running[request_id]
                self._settle(request_id, "ready")
        return watches

    def load_began(self, request_id: str) -> None:
        if request_id in self._running:
            self._loading_since[request_id] = time.monotonic()

    def loads_ended(self, request_ids: Iterable[str]) -> None:
        for request_id in self._loading_since.keys() & request_ids:
            del self._loading_since[request_id]
            sample = self._running[request_id]
            sample.loading_seconds = 0
            self._changed[sample.id] = sample

    def finished(self, request: Any, reply: dict[str, Any] | None) -> None:
        if (sample := self._sample_of(request.request_id)) is None:
            return
        self._ended[sample.id] = True
        if self._answering.pop(request.request_id, None):
            return
        if self.order.role == "decode":
            is_ready = request.status.name == "FINISHED_ERROR"
        else:
            self._note_transfer(sample, reply or {})
            is_ready = request.status.name in ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED")
            sample.declined = is_ready and (reply or {}).get("remote_num_tokens") == 0
        self._settle(request.request_id, "ready" if is_ready else "abandoned")

    def _sample_of(self, request_id: str) -> Sample | None:
        return self._running.get(request_id) or self._answering.get(request_id)

    def _settle(self, request_id: str, stand: Stand) -> None:
        if request_id in self._loading_since:
            self._time_load(request_id)
            del self._loading_since[request_id]
        sample = self._running.pop(request_id)
        sample.stand = stand
        self._changed[sample.id] = sample

    def _time_load(self, request_id: str) -> None:
        sample = self._running[request_id]
        sample.loading_seconds = time.monotonic() - self._loading_since[request_id]
        self._changed[sample.id] = sample

    def _note_transfer(self, sample: Sample, params: dict[str, Any]) -> None:
        for name in _LINKS:
            if (link := params.get(name)) and isinstance(link, str):
                sample.links = sorted({*sample.links, self._hash(link)})
                sample.links_are_exact |= name != _REQUEST_LINK or bool(_ENGINE_SUFFIX.search(link))
        if (source := params.get("remote_engine_id")) and isinstance(source, str):
            sample.source = self._hash(source)

    def _hash_prompt(self, request: Any) -> str:
        """Media are left out: D may not be given them, and their ids may differ between legs."""
        data = np.ascontiguousarray(request._all_token_ids, dtype="<i4").tobytes()
        if (embeddings := request.prompt_embeds) is not None:
            data += embeddings.cpu().contiguous().view(torch.uint8).numpy().tobytes()
        adapter = request.lora_request.lora_name if request.lora_request else None
        return self._hash((request.cache_salt or None, adapter), data)

    def _hash(self, names: object, data: bytes = b"") -> str:
        return blake3(ascii(names).encode() + data, key=self._secret).hexdigest(16)
