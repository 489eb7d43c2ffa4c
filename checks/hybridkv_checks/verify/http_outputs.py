"""Judges every token's logprobs, and measures their noise, with nothing but HTTP."""

import math
import random
import secrets
from collections.abc import Sequence
from typing import Any

from hybridkv.client.completion import Completion
from hybridkv.client.engine import EngineClient
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.logprobs import (
    SMALLEST_LIMIT,
    LogprobNoise,
    distance,
    judge_outputs,
    token_errors,
)
from hybridkv_checks.scenario.records import Edges, Request, random_tokens
from hybridkv_checks.scenario.runner import TOP_LOGPROBS, Way, predict, send

_RETRIES = 2
_CALIBRATION_PROMPTS = 8
# Rounding adds up over an answer, but not to so many times that of its first step, or a step of the
# logits' type. A fault of decoding itself does, and must not be learnt as noise.
_MOST_GROWTH = 8
# An engine as steady as float32 has no noise that comes and goes at so many times the limit.
_BEYOND_DOUBT = 10


class HttpOutputs:
    def __init__(
        self, way: Way, reference: EngineClient, others: Sequence[EngineClient], edges: Edges
    ) -> None:
        """Requests go `way`. `reference` may be a router, and `others` are compared with it."""
        self._way, self._reference, self._others, self._edges = way, reference, others, edges
        self.noise = LogprobNoise()
        self._first_step_noise = self._answer_noise = 0.0
        self._rng = random.Random(0)
        # Behind a router too, D loads nothing for a request that wants its prompt's logprobs.
        is_router = reference.endpoint.role == "router"
        self._no_transfer: dict[str, Any] = {"prompt_logprobs": TOP_LOGPROBS} if is_router else {}

    def examine(
        self,
        evidence: RequestEvidence,
        prompt: list[int],
        reply: Completion,
        *,
        calibrates: bool,
        salt: str = "",
        adapter: str = "",
    ) -> None:
        """Once a fault is known, noise measured beside it would mean nothing: no `calibrates`.

        A retry under the request's own `salt` hits what the request hit.
        """
        errors = self._errors(prompt, reply, adapter)
        if max(errors) > self.noise.limit and calibrates:
            self._calibrate(len(prompt), len(errors))
        limit, evidence.logprob_error = self.noise.limit, max(errors)
        check = evidence.outputs = judge_outputs(errors, limit)
        is_steady = limit == SMALLEST_LIMIT and not self.noise.logit_step
        is_beyond_doubt = is_steady and max(errors) > _BEYOND_DOUBT * limit
        if check.status == "pass" or is_beyond_doubt:
            return
        # An error that does not repeat may be noise from other traffic, or a rare fault.
        again = Request(evidence.label, prompt, len(errors), adapter=adapter)
        for _ in range(_RETRIES):
            tag = secrets.token_hex(8)
            retry = send(self._way, again, tag, {"cache_salt": salt or tag}).completion
            if not retry or max(self._errors(prompt, retry, adapter)) <= limit:
                check.status = "not-checked"
                return

    def _errors(self, prompt: list[int], reply: Completion, adapter: str) -> list[float]:
        tokens = prompt + reply.token_ids[:-1]
        fields = self._no_transfer | ({"model": adapter} if adapter else {})
        reference = predict(self._reference, tokens, len(prompt), **fields)
        return token_errors(reference, reply.answer) or [math.inf]

    def _calibrate(self, length: int, new_tokens: int) -> None:
        """This runs before an alarm, so that none rests on the noise of a few prompts."""
        noise, edges = self.noise, self._edges
        # One decode step is the least that shows how its kernels round.
        new_tokens = max(new_tokens, 2)
        # A shorter prompt could be padded with drafts, which is a bug and no noise.
        length = max(min(length, edges.max_model_len - new_tokens), 3)
        for _ in range(_CALIBRATION_PROMPTS):
            prompt = random_tokens(self._rng, length, edges.vocab_size)
            fields = {"cache_salt": secrets.token_hex(8), **self._no_transfer}
            reply = self._reference.complete(prompt, new_tokens, logprobs=TOP_LOGPROBS, **fields)
            tokens = prompt + reply.token_ids[:-1]
            predicted = predict(self._reference, tokens, length)
            errors = token_errors(predicted, reply.answer)
            # The first token comes from the prefill.
            noise.observe_decoding(errors[1:], predicted)
            self._first_step_noise = max([self._first_step_noise, *errors[:2]])
            self._answer_noise = max([self._answer_noise, *errors])
            for other in self._others:
                apart = distance(predicted, predict(other, tokens, length))
                noise.between = max(noise.between, apart)
        most = _MOST_GROWTH * max(self._first_step_noise, noise.logit_step)
        noise.own = min(self._answer_noise, most)
