"""The two ways in which the connector says no: to one request, or to the whole engine."""

from enum import StrEnum

from hybridkv.errors import UsageError


class Cause(StrEnum):
    """Why a request did not get P's state. These are metric labels and travel on the wire."""

    BAD_PARAMS = "bad-params"
    INCOMPATIBLE = "incompatible"
    UNREACHABLE = "unreachable"
    PEER_RESTARTED = "peer-restarted"
    LEASE_EXPIRED = "lease-expired"
    NOT_LEASED = "not-leased"
    TRANSPORT = "transport"
    TIMEOUT = "timeout"
    DIGEST = "digest"
    CHECKSUM = "checksum"
    INTERNAL = "internal"
    ABORTED = "aborted"
    LEASE_SPENT = "lease-spent"
    OTHER_PROMPT = "other-prompt"
    OTHER_WEIGHTS = "other-weights"


class LoadFailure(Exception):
    """One request cannot have its state. The engine lives on."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(cause, message)
        self.cause = cause
        self.message = message

    def __str__(self) -> str:
        return f"{self.cause}: {self.message}"

    def befalls_healthy_requests(self, *, was_granted: bool) -> bool:
        """Such a request is recomputed under either of vLLM's failure policies.

        Siblings share one ticket, and P answers a list of prompts after the last, when the first
        one's lease may be over. During an update P has other weights, or another hybridkv.
        """
        if self.cause is Cause.LEASE_EXPIRED:
            return not was_granted
        causes = Cause.LEASE_SPENT, Cause.OTHER_PROMPT, Cause.OTHER_WEIGHTS
        return self.cause in causes or isinstance(self, OtherProtocol)


class NobodyListens(LoadFailure):
    """The peer's machine has refused the connection, which is more than not being reachable."""


class OtherProtocol(LoadFailure):
    """P runs another release of hybridkv, as it does for a while in every rolling upgrade."""


class Unsupported(UsageError):
    """The engine must not start."""

    def __init__(self, what: str) -> None:
        super().__init__(f"HybridKVConnector does not support {what}")
