"""The one way in which a check sends a scenario's requests, to any deployment."""

import secrets
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from hybridkv.client.completion import Completion, Token
from hybridkv.client.engine import EngineClient, Prompt, RequestFailed
from hybridkv.client.handoff import Ticket, hand_over
from hybridkv.client.images import keyed
from hybridkv_checks.scenario.records import Conversation, Request, Round

TOP_LOGPROBS = 5
ABORT_MARK = "aborted-in-load-"
"""This follows the round's mark, in the id of a request that is to be aborted in its load."""


class Way(NamedTuple):
    """The engines that a request goes to. A router, or a lone engine, stands in for D."""

    prefill: EngineClient | None
    decode: EngineClient
    edit_ticket: Callable[[Ticket | None, Prompt], Ticket | None] | None = None
    join_legs: Callable[..., "Sent"] = hand_over
    """A stand-in for `hand_over` can hold a request between its legs, or see both of them end."""


@dataclass(frozen=True)
class Sent:
    """A failed request is evidence too: NaN logprobs, for one, come back as an HTTP error."""

    request: Request
    prompt: Prompt
    """This is the whole prompt, with any earlier turns."""
    tag: str
    """It is the request's id, and names it to the probe."""
    earlier_answer_at: int | None = None
    """If the prompt holds an earlier answer, it begins at this token."""
    completion: Completion | None = None
    failure: RequestFailed | None = None
    beginning: Completion | None = None
    """This is what a client that hung up had been sent by then."""
    turn: tuple[int, int, int] = (0, 0, 0)
    """These are its round's number, its conversation's, and its own place in that."""

    @property
    def tokens(self) -> list[int]:
        """Call only where the scenario has token ids. Text goes only through a router."""
        return cast(list[int], self.prompt)

    @property
    def keys(self) -> list[int]:
        """These are its tokens, with an id for each image in the place of that image's content."""
        return keyed(self.tokens, self.request.images)


Fields = Callable[[Request, str], Mapping[str, Any]]
"""Takes a request and its tag, and returns what to add to the body of each of its legs."""


def run_round(
    round_: Round,
    way_of: Callable[[Conversation], Way],
    fields: Fields = lambda *_: {},
    *,
    mark: str = "",
    number: int = 0,
) -> list[Sent]:
    """Returns the requests in the round's order. Each id begins with `mark`."""
    answering = [threading.Event() for _ in range(min(round_.leaders, len(round_.conversations)))]

    def converse(place: int, conversation: Conversation, way: Way) -> list[Sent]:
        leads = answering[place] if place < len(answering) else None
        for leader in () if leads else answering:
            leader.wait()
        said: list[Sent] = []
        try:
            for request in conversation:
                last = said[-1] if request.follows else None
                tag = mark + (ABORT_MARK if request.aborted_in_load else "") + secrets.token_hex(8)
                if last and not last.completion:
                    break  # There is no answer for a second turn to follow.
                body = {"cache_salt": round_.salt + request.salt, **fields(request, tag)}
                sent = send(way, request, tag, body, last, leads.set if leads else None)
                said.append(replace(sent, turn=(number, place, len(said))))
        finally:
            if leads:
                leads.set()
        return said

    ways = [way_of(conversation) for conversation in round_.conversations]
    pool = ThreadPoolExecutor(round_.in_flight)
    try:
        conversations = pool.map(converse, range(len(ways)), round_.conversations, ways)
        return [sent for said in conversations for sent in said]
    finally:
        # Waiting would hold up Ctrl-C until the engines had answered.
        pool.shutdown(wait=False, cancel_futures=True)


def send(
    way: Way,
    request: Request,
    tag: str,
    fields: Mapping[str, Any],
    last_turn: Sent | None = None,
    on_first_token: Callable[[], None] | None = None,
) -> Sent:
    """Sends one request. Raises `RequestFailed` only if it is P's leg of two that fails."""
    prompt, fields = request.prompt, {**fields, "request_id": tag}
    if request.adapter:
        fields["model"] = request.adapter
    if request.images:
        fields["images"] = request.images
    first_leg, answer_at = dict(fields), len(last_turn.prompt) if last_turn else None
    if last_turn and (earlier := last_turn.completion):
        answer = earlier.token_ids[request.dropped :]
        prompt = [*last_turn.tokens, *answer, *cast(list[int], prompt)]
        # In a bidirectional set-up D's reply has a ticket, by which P takes the turn's state back.
        if earlier.kv_transfer_params:
            asks = {"do_remote_decode": True, "do_remote_prefill": False}
            first_leg["kv_transfer_params"] = earlier.kv_transfer_params | asks

    def answer_on(engine: EngineClient, **more: Any) -> Sent:
        body = {"logprobs": TOP_LOGPROBS, **request.sampling, **fields, **more}
        try:
            if request.hangs_up:
                beginning = engine.hang_up(prompt, request.new_tokens, **body)
                return Sent(request, prompt, tag, answer_at, beginning=beginning)
            reply = engine.complete(
                prompt, request.new_tokens, on_first_token=on_first_token, **body
            )
        except RequestFailed as failure:
            return Sent(request, prompt, tag, answer_at, failure=failure)
        return Sent(request, prompt, tag, answer_at, reply)

    def decode_leg(ticket: Ticket | None) -> Sent:
        edited = way.edit_ticket(ticket, prompt) if way.edit_ticket else ticket
        return answer_on(way.decode, kv_transfer_params=edited)

    if way.prefill is None or request.legs == "decode":
        return answer_on(way.decode)
    if request.legs == "prefill":
        return answer_on(way.prefill)
    return way.join_legs(way.prefill, prompt, first_leg, decode_leg)


def predict(engine: EngineClient, tokens: list[int], start: int, **fields: Any) -> list[Token]:
    """Returns the logprobs of `tokens` from `start` on, and then of the next token.

    The engine computes them with no transfer and no cache.
    """
    fields = {"cache_salt": secrets.token_hex(8), "logprobs": TOP_LOGPROBS, **fields}
    if start < len(tokens):
        fields["prompt_logprobs"] = TOP_LOGPROBS
    predicted = engine.complete(tokens, **fields).predicted(tokens, start)
    if len(predicted) != len(tokens) - start + 1:
        raise RequestFailed(f"The {engine.endpoint.title} does not return the logprobs asked for.")
    return predicted
