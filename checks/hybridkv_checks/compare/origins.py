"""Tells where wrong restored state came from: a store, a load, or other tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hybridkv.probe.history.log import by_part
from hybridkv.probe.history.records import Rows, Stint
from hybridkv.state.address import Part
from hybridkv_checks.compare.evidence import Origin, WrongHeads


class Computation(NamedTuple):
    """Holds all that one rank restored and wrote in one stint."""

    tokens: np.ndarray
    """An image's content has an id of its own here, unlike in the stint."""
    stint: Stint
    bundles: list[list[Part]]
    namespace: str


def shared_length(ours: np.ndarray, theirs: np.ndarray) -> int:
    length = min(len(ours), len(theirs))
    differing = np.flatnonzero(ours[:length] != theirs[:length])
    return int(differing[0]) if len(differing) else length


def origin_of(
    place: WrongHeads, own: Computation, others: Sequence[Computation], poison: int | None
) -> Origin | None:
    """Looks at the first wrong token. `poison` is the fingerprint of a head that nothing wrote."""
    token = place.tokens[0]
    wrong = _restored_at(own, place, token)
    if wrong is None:
        return None
    if (wrong == poison).any():
        return Origin("loaded-wrongly", "The load never wrote it.")
    for other in others:
        for start, values in _of_heads(other, other.stint.written, place):
            for found in np.flatnonzero((values == wrong).any(1) & wrong.all()):
                return _other_tokens(place, own, other, start + int(found))
    if not _was_loaded(own, place):
        return None
    again = [
        loaded
        for other in others
        if other.stint is not own.stint and other.namespace == own.namespace
        if shared_length(own.tokens, other.tokens) > token and _was_loaded(other, place)
        if (loaded := _restored_at(other, place, token)) is not None
    ]
    if not again:
        return None
    if all((values == wrong).all() for values in again):
        text = "Every load of it gave the same bytes, so they were stored, or are always read, so."
        return Origin("stored-wrongly", text)
    return Origin("loaded-wrongly", "Another load of the same state gave other bytes.")


def _other_tokens(place: WrongHeads, own: Computation, other: Computation, token: int) -> Origin:
    is_same_text = shared_length(own.tokens, other.tokens) > token
    if is_same_text and token == place.tokens[0]:
        if other.namespace != own.namespace:
            return Origin("other-tokens", "It was computed under another cache salt or adapter.")
        return Origin("other-tokens", "It is another head's state.")
    if (
        token == place.tokens[0]
        and own.stint.tokens[: token + 1] == other.stint.tokens[: token + 1]
    ):
        return Origin("other-tokens", "It was computed for the same tokens with another image.")
    whose = "this prompt" if is_same_text else "another prompt"
    if place.part.is_recurrent:
        return Origin("other-tokens", f"It is the state of {whose} after {token + 1:,} tokens.")
    return Origin("other-tokens", f"It is the state of token {token:,} of {whose}.")


def _was_loaded(computation: Computation, place: WrongHeads) -> bool:
    stint = computation.stint
    first_loaded = stint.steps[0].start - stint.admission.offloaded
    return first_loaded <= place.tokens[0] < stint.steps[0].start


def _restored_at(computation: Computation, place: WrongHeads, token: int) -> np.ndarray | None:
    for start, values in _of_heads(computation, computation.stint.restored, place):
        if start <= token < start + len(values):
            return np.asarray(values[token - start])
    return None


def _of_heads(
    computation: Computation, record: Sequence[Rows], place: WrongHeads
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields a first token, and the fingerprints of the wrong heads from there on."""
    columns = np.array(place.heads) - place.part.first_head
    for rows in record:
        if place.part in (parts := computation.bundles[rows.bundle]):
            yield rows.start, by_part(parts, rows.values())[parts.index(place.part)][:, columns]
