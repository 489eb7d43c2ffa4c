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
    INTERNAL = "internal"
    ABORTED = "aborted"
    LEASE_SPENT = "lease-spent"
    OTHER_PROMPT = "other-prompt"
    OTHER_WEIGHTS = "other-weights"


# Sibling requests that share one ticket fail with these causes, and recompute under either policy.
SIBLING_CAUSES = frozenset({Cause.LEASE_SPENT, Cause.OTHER_PROMPT})


class LoadFailure(Exception):
    """One request cannot have its state. The engine lives on."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(cause, message)
        self.cause = cause
        self.message = message

    def __str__(self) -> str:
        return f"{self.cause}: {self.message}"


class NobodyListens(LoadFailure):
    """The peer's machine has refused the connection, which is more than not being reachable."""


class OtherProtocol(LoadFailure):
    """P runs another release of hybridkv, as it does for a while in every rolling upgrade."""


class Unsupported(UsageError):
    """The engine must not start."""

    def __init__(self, what: str) -> None:
        super().__init__(f"HybridKVConnector does not support {what}")
