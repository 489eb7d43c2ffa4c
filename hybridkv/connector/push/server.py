"""P's end of the side channel in push mode, where D's offers meet P's workers.

A finished request has a lease as in pull mode. Its stream holds that lease, and ends with it.
"""

import math
import secrets
import time
from collections.abc import Mapping

from hybridkv.connector.control import wire
from hybridkv.connector.control.lease_server import LeaseServer
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.push.streams import Stream, StreamTable
from hybridkv.connector.settings import Settings

# How long an answer waits before it says `Pending`. A join holds one of D's few threads for a P.
_JOIN_SECONDS = 0.1
_AWAIT_SECONDS = 1.0


class PushServer(LeaseServer):
    def __init__(self, settings: Settings, engine: wire.Engine) -> None:
        self._streams = StreamTable(len(engine.workers), settings.lease_seconds)
        # Streams whose lease has yet to be reaped, by request.
        self._leased: dict[str, Stream] = {}
        self._awaiting_sums: list[Stream] = []
        super().__init__(settings, engine)

    # For the scheduler.

    def open(self, request_id: str, identity: str, num_tokens: int) -> Stream:
        stream = Stream(secrets.token_hex(16), request_id, identity, num_tokens)
        with self._changed:
            self._streams.add(stream)
        return stream

    def advance(self, stream: Stream, attempt: int) -> None:
        with self._changed:
            stream.attempt = attempt
            stream.progress += 1
            if stream.progress == 1:
                self._changed.notify_all()

    def finish(self, stream: Stream, lease_id: str) -> None:
        """Attaches the finished request's lease, which must have been granted, to its stream."""
        with self._changed:
            stream.lease = lease_id
            if self.sum_sizes:
                stream.sums = None
                self._awaiting_sums.append(stream)
            self._leased[stream.request_id] = stream
            self._update_lease(stream)
            self._changed.notify_all()

    def publish_sums(self, sums: Mapping[str, bytes]) -> None:
        """vLLM gives a request's checksums in the step after its end, or never."""
        if not self._awaiting_sums:
            return
        with self._changed:
            while self._awaiting_sums:
                stream = self._awaiting_sums.pop()
                stream.sums = sums.get(stream.request_id, b"")
            self._changed.notify_all()

    def end(self, stream: Stream, cause: Cause, reason: str) -> None:
        with self._changed:
            self._streams.end(stream, cause, reason)
            self._update_lease(stream)
            self._changed.notify_all()

    def reap(self) -> list[tuple[str, Cause]]:
        expired = Cause.LEASE_EXPIRED, f"D was not heard from for {self._table.seconds:g} s"
        with self._changed:
            for stream in self._streams.silent(time.monotonic()):
                self.end(stream, *expired)
            ended = super().reap()
            for request_id, _ in ended:
                stream = self._leased.pop(request_id)
                self.end(stream, *expired)
            return ended

    def _update_lease(self, stream: Stream) -> None:
        if stream.lease is None or self._leased.get(stream.request_id) is not stream:
            return
        if stream.ending and stream.ending[0] is Cause.LEASE_EXPIRED:
            self._table.expire(stream.lease)
        elif stream.ending:
            self._table.release(stream.lease, stream.id)
        elif stream.reader:
            # The claim lasts while the stream is open, since the stream has its own deadline.
            self._table.claim(stream.lease, stream.id, math.inf)

    # For the side channel.

    def answer(self, request: wire.Message) -> wire.Message:
        with self._changed:
            match request:
                case wire.Join():
                    return self._join(request)
                case (
                    wire.Claim(engine)
                    | wire.Offer(engine)
                    | wire.Await(engine)
                    | wire.Withdraw(engine)
                ):
                    self._check_engine(engine)
                    return self._answer_reader(request)
                case wire.Release(_, stream_id, reader):
                    stream = self._streams.open.get(stream_id)
                    if stream and stream.reader == reader:
                        self.end(stream, Cause.ABORTED, "D has let the request go")
                    return wire.Done()
                case wire.Poll() | wire.Wrote() | wire.Stopped() if secrets.compare_digest(
                    request.secret, self.secret
                ):
                    return self._answer_worker(request)
            return super().answer(request)

    def _join(self, join: wire.Join) -> wire.Message:
        if join.identity is None:
            # The cause is LEASE_SPENT, so that a retry under the same id is computed on D.
            rejected = Cause.LEASE_SPENT, "D has rejected the request"
            streams = self._streams.unjoined(join.request)
            for unwanted in streams:
                self.end(unwanted, *rejected)
            if streams:
                raise LoadFailure(*rejected)
            self._changed.wait(_JOIN_SECONDS)
            return wire.Pending(None)
        deadline = time.monotonic() + min(_JOIN_SECONDS, self._patience)
        while True:
            now = time.monotonic()
            stream = self._streams.join(join, now)
            if stream:
                self._update_lease(stream)
            if stream and (stream.progress or join.leaving):
                return wire.Joined(
                    self.engine_id,
                    stream.id,
                    stream.num_tokens,
                    stream.identity,
                    stream.weights,
                    self.sum_sizes,
                )
            if now >= deadline:
                if stream is None:
                    self._refuse_other_prompt(join)
                return wire.Pending(stream.progress if stream else None)
            self._changed.wait(deadline - now)

    def _refuse_other_prompt(self, join: wire.Join) -> None:
        """Each engine makes its own tokens, and an update may bring a new chat template."""
        if streams := self._streams.counterparts(join):
            self.end(streams[0], Cause.LEASE_SPENT, "D has another prompt under this id")
            raise LoadFailure(Cause.OTHER_PROMPT, "P has other tokens, salt or LoRA under this id")

    def _answer_reader(
        self, request: wire.Claim | wire.Offer | wire.Await | wire.Withdraw
    ) -> wire.Message:
        streams, patience = self._streams, min(_AWAIT_SECONDS, self._patience)
        match request:
            case wire.Claim(_, stream_id, reader):
                stream = streams.renew(stream_id, reader, time.monotonic())
                return wire.Grant(
                    stream.identity, stream.num_tokens, [], self._table.seconds, stream.weights
                )
            case wire.Offer():
                streams.offer(request)
                self._changed.notify_all()
                return wire.Done()
            case wire.Await(_, stream_id, rank):
                reports = self._changed.wait_for(
                    lambda: streams.find(stream_id).reports(rank), patience
                )
                stream = streams.find(stream_id)
                if not reports or stream.lease is None:
                    return wire.Pending(stream.progress)
                return wire.Written(
                    stream.lease,
                    self._table.find(stream.lease).blocks,
                    sum(report.num_bytes for report in reports),
                    sum(report.num_descriptors for report in reports),
                    stream.sums or b"",
                )
            case wire.Withdraw(_, stream_id, rank):
                if stream_id in streams.open:
                    self.end(streams.open[stream_id], Cause.ABORTED, "a rank of D has given up")
                quiet = self._changed.wait_for(lambda: streams.quiet(stream_id, rank), patience)
                return quiet or wire.Pending(0)

    def _answer_worker(self, request: wire.Poll | wire.Wrote | wire.Stopped) -> wire.Message:
        streams = self._streams
        match request:
            case wire.Poll(_, rank, taken):
                return wire.WorkerCommands(
                    self._changed.wait_for(lambda: streams.commands(rank, taken), self._patience)
                )
            case wire.Wrote():
                streams.wrote(request)
            case wire.Stopped(stream=stream_id, failure=failure):
                if stream_id in streams.open:
                    why = failure or wire.Refusal(Cause.ABORTED, "P is shutting down")
                    self.end(streams.open[stream_id], why.cause, why.message)
                streams.stopped(request)
        self._changed.notify_all()
        return wire.Done()
