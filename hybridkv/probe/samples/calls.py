"""What the sampler is asked, and what it answers.

One call does a whole round's work, since each call makes the engine finish its queued steps.
"""

from typing import Annotated, Literal

import msgspec

from hybridkv.probe.capture.messages import RankTrace
from hybridkv.state.address import Span
from hybridkv.state.snapshot import Digest

SAMPLES_METHOD = "hybridkv_samples"
MAX_HELD = 1024
"""The most samples that an engine holds. It passes over further requests, and counts them."""

Role = Literal["prefill", "decode"]
Stand = Literal["running", "ready", "abandoned"]
"""A sample is ready once P has handed it over, or once D has begun it or failed it."""


class DigestJob(msgspec.Struct):
    """Digests to work out beside the model. A later round brings them."""

    id: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    replica: int
    sample: str
    slices: dict[int, list[tuple[int, Span]]]
    """The shard indices and spans to digest, by rank."""


class Poll(msgspec.Struct, tag=True, kw_only=True):
    """Starts the sampling or renews its lease. Answered with `SampleUpdate`."""

    key: Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
    """Names the client. Engines that are given the same key choose the same prompts."""
    role: Role
    share: Annotated[float, msgspec.Meta(ge=0, le=1)]
    memory_budget: Annotated[int, msgspec.Meta(ge=0)]
    """The most bytes that each rank may hold in captures."""
    lease_seconds: Annotated[float, msgspec.Meta(gt=0, le=600)]
    jobs: list[DigestJob] = []
    release: list[str] = []
    compared: list[str] = []
    """The captures of these samples are freed, and their requests are still followed."""
    wants_all_lives: bool = False
    """Every request that has begun is reported as far as it has come."""


class Stop(msgspec.Struct, tag=True):
    key: str


SampleCall = Poll | Stop


class Sample(msgspec.Struct, kw_only=True):
    """One leg of a request. Every text in it is random, or a keyed hash."""

    id: str
    prompt: str
    """A hash of the tokens, embeddings, salt and adapter, before any connector cuts the prompt."""
    name: str
    """A hash of the request's id, without the suffix that each engine adds."""
    family: str
    """A hash shared by one request's `n` choices, which an engine runs as separate requests."""
    links: list[str]
    """Hashes of the ids that name this transfer in `kv_transfer_params`."""
    links_are_exact: bool = False
    """Whether `links` name one run of P. A pushed request's own id does not: a retry has it too."""
    source: str | None = None
    """A hash of P's engine id, as P's reply or D's ticket gives it."""
    declined: bool = False
    """P finished, and replied that there is nothing to load."""
    loading_seconds: float = 0
    """How long D has waited for a load that has not ended. Time in D's own queue is left out."""
    may_load: bool = True
    """vLLM loads nothing for a request that wants the prompt's logprobs."""
    stand: Stand = "running"


class RankUpdate(msgspec.Struct):
    traces: dict[str, RankTrace]
    """The traces of the samples that have become ready or have ended, by sample id."""
    digests: dict[int, list[Digest] | None]
    """The digests of each finished job, by its id. None if the job was refused or failed."""
    changed: list[str] = []
    """The samples that are still followed, and in whose state this rank has found a change."""


class SampleUpdate(msgspec.Struct, kw_only=True):
    """What has happened on one data-parallel replica since the last call."""

    replica: int
    requests: int
    passed_over: int
    is_fresh: bool
    """No lease was running, so requests may have gone by unseen."""
    samples: list[Sample]
    """A sample is listed when it arrives, while it loads, and when it has stopped running."""
    ended: dict[str, bool] = {}
    """The samples whose histories are to be judged, by id. False if the request still runs."""
    ranks: list[RankUpdate]
    tp: int = 0
    """How many of `ranks` make up each stage of a pipeline. With 0, all do."""
