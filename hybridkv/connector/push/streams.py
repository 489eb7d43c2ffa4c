"""Who may still write to which of D's blocks. Pure: the caller supplies the time and the lock.

A stream is one request on P, from its arrival until its one reader lets go. Each offer from a rank
of D starts a writer on some ranks of P. An ended stream takes no offer, and is remembered at least
until its last writer has stopped. So once `quiet` has answered, nothing more is written.
"""

import functools
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from hybridkv.connector.control import wire
from hybridkv.connector.control.names import Name, name_of
from hybridkv.connector.control.ticket import without_media
from hybridkv.connector.failures import Cause, LoadFailure

_REMEMBERED_ENDINGS = 4096
_COMMANDS_AT_ONCE = 4


@dataclass(eq=False)
class Stream:
    id: str
    request_id: str
    identity: str
    num_tokens: int
    # The label of P's weights at its first step. It is set before D can read it.
    weights: str = ""
    # Counts the steps in which P has worked on it.
    progress: int = 0
    attempt: int = 0
    # Set when the request has finished. The attempt is then the last.
    lease: str | None = None
    # vLLM's checksums. They are None from the request's end until the step that brings them.
    sums: bytes | None = b""
    reader: str | None = None
    reader_deadline: float | None = None
    offered: set[int] = field(default_factory=set)
    # The writers that have not stopped, by rank of D and rank of P, each with its latest report.
    writers: dict[tuple[int, int], wire.Wrote | None] = field(default_factory=dict)
    landed: bool = True
    ending: tuple[Cause, str] | None = None

    @functools.cached_property
    def name(self) -> Name:
        return name_of(self.request_id)

    def check(self) -> None:
        if self.ending:
            raise LoadFailure(*self.ending)

    def reports(self, rank: int) -> list[wire.Wrote] | None:
        """None until all of the finished request's state has landed on that rank of D."""
        if self.sums is None:
            return None
        reports = [report for (to, _), report in self.writers.items() if to == rank]
        current = [report for report in reports if report and report.attempt == self.attempt]
        return current if self.lease and reports and len(current) == len(reports) else None


class _Mailbox:
    """The commands for one worker. Each stays until the worker says that it has it."""

    def __init__(self) -> None:
        self.commands: deque[wire.Offer | wire.Stop] = deque()
        self._taken = 0

    def after(self, taken: int) -> list[wire.Offer | wire.Stop]:
        while self._taken < taken and self.commands:
            self.commands.popleft()
            self._taken += 1
        return list(islice(self.commands, _COMMANDS_AT_ONCE))


class StreamTable:
    def __init__(self, ranks: int, seconds: float) -> None:
        self._seconds = seconds
        self._mailboxes = [_Mailbox() for _ in range(ranks)]
        self.by_id: dict[str, Stream] = {}
        self.open: dict[str, Stream] = {}
        self._by_identity: dict[str, list[Stream]] = {}
        self._over: deque[Stream] = deque()

    def add(self, stream: Stream) -> None:
        self.by_id[stream.id] = self.open[stream.id] = stream
        self._by_identity.setdefault(without_media(stream.identity), []).append(stream)

    def find(self, stream_id: str) -> Stream:
        """The stream if it is open, or the reason why not."""
        if stream_id not in self.by_id:
            raise LoadFailure(Cause.NOT_LEASED, "P knows no such stream")
        self.by_id[stream_id].check()
        return self.by_id[stream_id]

    def join(self, join: wire.Join, now: float) -> Stream | None:
        """Siblings with equal prompts take a stream each. None: the request has not reached P."""
        reader = join.reader
        same_prompt = self._by_identity.get(without_media(join.identity or ""), ())
        alike = [
            it
            for it in same_prompt
            if it.name.answers_to(join.request)
            # Siblings reach P one by one, and a later one must not take an earlier one's stream.
            and (join.choice is None or it.name.choice in (None, join.choice))
            and it.name.prompt_under(join.request) >= join.prompt
        ]
        if join.by_prompt and not alike:
            # Any response with this prompt has the right state. One that has ended or is taken
            # may be an earlier request's, so it says nothing about this one.
            alike = [
                it
                for it in same_prompt
                if it.name.is_response
                and (it.reader == reader or (it.reader is None and not it.ending))
            ]
        # With other media D must hear of the stream all the same, to refuse it without a wait.
        alike = [it for it in alike if it.identity == join.identity] or alike
        own = [it for it in alike if it.reader == reader]
        spare = [it for it in alike if it.reader is None]
        for stream in own or [it for it in spare if not it.ending] or spare[-1:]:
            stream.check()
            stream.reader, stream.reader_deadline = reader, now + self._seconds
            return stream
        if alike:
            raise LoadFailure(Cause.LEASE_SPENT, "another request has taken this state")
        return None

    def counterparts(self, join: wire.Join) -> list[Stream]:
        """The free streams in this request's very place, whatever their prompt."""
        return [
            it
            for it in self.unjoined(join.request)
            if (it.name.choice, it.name.prompt_under(join.request)) == (join.choice, join.prompt)
        ]

    def unjoined(self, key: str) -> list[Stream]:
        return [it for it in self.open.values() if it.reader is None and it.name.answers_to(key)]

    def renew(self, stream_id: str, reader: str, now: float) -> Stream:
        stream = self.find(stream_id)
        if reader != stream.reader:
            raise LoadFailure(Cause.NOT_LEASED, "this stream is another reader's")
        stream.reader_deadline = now + self._seconds
        return stream

    def silent(self, now: float) -> list[Stream]:
        """The open streams whose reader has not been heard from in time."""
        deadlines = ((it, it.reader_deadline) for it in self.open.values())
        return [it for it, deadline in deadlines if deadline is not None and now >= deadline]

    def offer(self, offer: wire.Offer) -> None:
        stream = self.find(offer.stream)
        if offer.rank in stream.offered:
            return
        if not offer.writers or max(offer.writers) >= len(self._mailboxes):
            raise LoadFailure(Cause.INCOMPATIBLE, "the offer names ranks that P does not have")
        if offer.held >= stream.num_tokens:
            raise LoadFailure(Cause.INCOMPATIBLE, "the offer leaves no token to write")
        stream.offered.add(offer.rank)
        for rank in set(offer.writers):
            stream.writers[offer.rank, rank] = None
            self._mailboxes[rank].commands.append(offer)

    def commands(self, rank: int, taken: int) -> list[wire.Offer | wire.Stop]:
        return self._mailboxes[rank].after(taken)

    def wrote(self, report: wire.Wrote) -> None:
        stream, writer = self.by_id.get(report.stream), (report.receiver_rank, report.rank)
        if stream and writer in stream.writers:
            before = stream.writers[writer]
            if before is None or before.attempt < report.attempt:
                stream.writers[writer] = report

    def stopped(self, report: wire.Stopped) -> None:
        """Notes that a writer has stopped. Its stream must have ended already."""
        stream, writer = self.by_id.get(report.stream), (report.receiver_rank, report.rank)
        if stream and writer in stream.writers:
            del stream.writers[writer]
            stream.landed &= report.landed
            self._file_if_over(stream)

    def end(self, stream: Stream, cause: Cause, reason: str) -> None:
        if stream.ending:
            return
        stream.ending = cause, reason
        del self.open[stream.id]
        for rank in {rank for _, rank in stream.writers}:
            self._mailboxes[rank].commands.append(wire.Stop(stream.id))
        self._file_if_over(stream)

    def quiet(self, stream_id: str, rank: int) -> wire.Quiet | None:
        """None while something may yet be written to that rank of D."""
        stream = self.by_id.get(stream_id)
        if stream is None:
            return wire.Quiet(landed=False)
        if not stream.ending or any(to == rank for to, _ in stream.writers):
            return None
        return wire.Quiet(stream.landed)

    def _file_if_over(self, stream: Stream) -> None:
        if stream.writers:
            return
        self._over.append(stream)
        if len(self._over) > _REMEMBERED_ENDINGS:
            oldest = self._over.popleft()
            del self.by_id[oldest.id]
            text = without_media(oldest.identity)
            self._by_identity[text].remove(oldest)
            if not self._by_identity[text]:
                del self._by_identity[text]
