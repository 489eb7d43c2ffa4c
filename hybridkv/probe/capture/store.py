"""Hands out one rank's captures by their tags, and drops those that nobody has come for."""

import math
import threading
import time

from hybridkv.probe.capture.messages import GetDigests, GetTrace, Release, StoreCall
from hybridkv.probe.capture.recorder import Recorder
from hybridkv.probe.guard import Refusal, guard
from hybridkv.state.values import as_bytes

_EXPIRY_PERIOD_SECONDS = 2.0
# A shard may be asked for once by each rank of the other engine.
PIECES_PER_SHARD = 64


class CaptureStore:
    def __init__(self, recorder: Recorder, replica: int, rank: int) -> None:
        self._recorder, self._replica, self._rank = recorder, replica, rank

    def start_expiring(self) -> None:
        """Expiry runs in a thread, since an idle engine runs none of the probe's code."""

        def expire() -> None:
            while True:
                time.sleep(_EXPIRY_PERIOD_SECONDS)
                # Captures that nobody can fetch any more go at once.
                self._recorder.expire(math.inf if guard.problem else time.monotonic())

        threading.Thread(target=expire, name="hybridkv-expiry", daemon=True).start()

    def answer(self, call: StoreCall) -> object:
        recorder = self._recorder
        if isinstance(call, Release):
            owned = [] if call.owner is None else recorder.renew(call.owner)
            recorder.release([*call.tags, *(followed.watch.tag for followed in owned)])
            return None
        if followed := recorder.by_tag.get(call.tag):
            if followed.watch.sampled:
                raise Refusal("the state of a user's request does not leave the engine")
            followed.used_at = time.monotonic()
        if isinstance(call, GetTrace):
            if call.release:
                recorder.release([call.tag])
            return followed and followed.read_trace()
        if call.replica != self._replica:
            return []
        if followed is None or call.stage not in followed.captures:
            raise Refusal(f"it holds no {call.stage} state under the tag {call.tag[:64]}")
        snapshot = followed.captures[call.stage].snapshot
        if isinstance(call, GetDigests):
            slices = call.slices.get(self._rank, [])
            _check_shards([index for index, _ in slices], len(snapshot.shards))
            try:
                return snapshot.digests(slices, call.finite)
            except ValueError as error:
                raise Refusal(str(error)) from None
        indices = call.shards.get(self._rank, [])
        _check_shards(indices, len(snapshot.shards))
        return [as_bytes(values) for values in snapshot.values(indices)]


def _check_shards(indices: list[int], count: int) -> None:
    """A short call that named one shard many times could ask for any amount of memory or time."""
    most = PIECES_PER_SHARD * count
    if len(indices) > most or not all(0 <= index < count for index in indices):
        raise Refusal(f"the capture has {count} shards, and a call may ask for {most} pieces")
