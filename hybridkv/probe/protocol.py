"""How a call reaches the probe, and how its answers come back. Imports nothing heavy."""

from collections.abc import Callable
from typing import Any

import msgspec

from hybridkv.compat.inspection import as_loaded, in_source_or_as_loaded, require
from hybridkv.compat.releases import is_tested, refuse_if_too_old
from hybridkv.errors import EngineError, HybridKVError
from hybridkv.probe.guard import SWITCHED_OFF, Refusal, logger

# Each kind of call has a path, which holds the version of those calls.
ROUTE = "/hybridkv/probe/v1"
TABLES_ROUTE = "/hybridkv/tables/v1"
SAMPLES_ROUTE = "/hybridkv/samples/v1"
CACHES_ROUTE = "/hybridkv/caches/v1"
IMAGES_ROUTE = "/hybridkv/images/v1"
TOKEN_HEADER = "x-hybridkv-probe-token"
MAX_CALL_BYTES = 1 << 20
# The method that the probe gives the engine core.
CORE_METHOD = "hybridkv_call"


class ProbeOff(EngineError):
    """The probe has switched itself off, so no later call can succeed."""


class ProbeReply(msgspec.Struct):
    value: msgspec.Raw = msgspec.Raw(msgspec.msgpack.encode(None))
    error: str | None = None


def answered(work: Callable[[], object]) -> bytes:
    """The packed reply of `work`. An error raised into vLLM's RPC loop could end the engine."""
    try:
        return msgspec.msgpack.encode(ProbeReply(msgspec.Raw(msgspec.msgpack.encode(work()))))
    except Exception as error:
        return refused(error)


def refused(error: Exception) -> bytes:
    """The packed `ProbeReply` to a call that ended in `error`."""
    if isinstance(error, Refusal):
        return msgspec.msgpack.encode(ProbeReply(error=str(error)))
    logger.error("A call to the probe failed", exc_info=error)
    return msgspec.msgpack.encode(ProbeReply(error=f"{type(error).__name__}: {error}"))


def refuse_unless_supported(*features: str) -> None:
    """Holds the vLLM of this engine to the contract."""
    import vllm

    # Reading source stalls the engine, so it is skipped for a tested release, which CI has read.
    inspector = as_loaded if is_tested(vllm.__version__) else in_source_or_as_loaded
    try:
        refuse_if_too_old(vllm.__version__, "its vLLM")
        require(*features, inspector=inspector)
    except HybridKVError as error:
        raise Refusal(error.message.removesuffix(".")) from None


def unpack(packed: bytes, answer_type: Any) -> Any:
    """The value of a packed `ProbeReply`. Raises `Refusal` if it has none."""
    answer = msgspec.msgpack.decode(packed, type=ProbeReply)
    if answer.error is not None:
        raise Refusal(answer.error)
    return msgspec.msgpack.decode(answer.value, type=answer_type)


def read_answers(response: bytes, answer_type: Any, engine: str) -> list[Any]:
    """One value from each rank or replica that answered. Raises `EngineError` if any refused."""
    try:
        values = [
            unpack(one, answer_type) for one in msgspec.msgpack.decode(response, type=list[bytes])
        ]
    except Refusal as refusal:
        kind = ProbeOff if str(refusal).startswith(SWITCHED_OFF) else EngineError
        raise kind(f"The probe on {engine} refused: {refusal}.") from None
    except msgspec.DecodeError as error:
        raise EngineError(
            f"{engine} did not answer as the probe does: {error}.",
            "The engine needs the probe of this release of hybridkv.",
        ) from None
    if not values:
        raise EngineError(f"The probe on {engine} gave no answer.")
    return values
