"""Takes each prompt's answer with no transfer and no cache, while there is no load."""

import secrets
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from hybridkv.client.completion import Token
from hybridkv.client.engine import EngineClient
from hybridkv.errors import EngineError
from hybridkv.launch import Deployment
from hybridkv_checks.compare.logprobs import token_errors
from hybridkv_checks.scenario.records import Request
from hybridkv_checks.scenario.runner import Way, send
from hybridkv_checks.soak.endings import reply_to
from hybridkv_checks.soak.records import Calibration
from hybridkv_checks.soak.workload import Mix, SoakPrompt

# D gets so few that it preempts none. P's take other batches, so that their noise is measured.
_IN_FLIGHT = {"decode": 3, "prefill": 8}
# Healthy runs are few, so the next one may lie further out than those seen.
_MARGIN = 10
_FLOOR = 2e-4


@dataclass(frozen=True)
class References:
    answers: dict[SoakPrompt, list[Token]]
    witness: Calibration


def logprob_error(reference: list[Token], answer: list[Token]) -> float:
    return max(token_errors(reference, answer), default=0.0)


def tolerance_for(noise: Iterable[float]) -> float:
    return max(_MARGIN * max(noise), _FLOOR)


def _own_answers(
    pair: Deployment, role: str, cases: list[SoakPrompt], timeout: float
) -> list[list[Token]]:
    def ask(case: SoakPrompt) -> list[Token]:
        request, tag = Request("reference", case.tokens, case.new_tokens), secrets.token_hex(8)
        reply = reply_to(lambda: send(Way(None, engine), request, tag, {"cache_salt": tag}))
        if reply.ending != "answered":
            pair.raise_if_dead()
            raise EngineError(f"The {role} engine gave no reference. {reply.message}")
        return reply.tokens

    with (
        closing(EngineClient(pair, role, timeout)) as engine,
        ThreadPoolExecutor(_IN_FLIGHT[role]) as pool,
    ):
        return list(pool.map(ask, cases))


def take_references(pair: Deployment, mix: Mix, timeout: float) -> References:
    controls = [mix.control(case) for case in mix.cases]
    with ThreadPoolExecutor(1) as beside:
        on_prefill = beside.submit(_own_answers, pair, "prefill", [*mix.cases, *controls], timeout)
        references = _own_answers(pair, "decode", mix.cases, timeout)
    again, damaged = (on_prefill.result()[: len(controls)], on_prefill.result()[len(controls) :])
    noise = list(map(logprob_error, references, again))
    tolerance = tolerance_for(noise)
    caught = sum(error > tolerance for error in map(logprob_error, references, damaged))
    witness = Calibration(
        noise=max(noise), tolerance=tolerance, controls=len(controls), controls_caught=caught
    )
    return References(dict(zip(mix.cases, references, strict=True)), witness)


def renew_references(pair: Deployment, old: References, timeout: float) -> References:
    """Asks a D with new weights. P cannot measure their noise yet, so the tolerance stays."""
    cases = list(old.answers)
    answers = _own_answers(pair, "decode", cases, timeout)
    return References(dict(zip(cases, answers, strict=True)), old.witness)


def count_changed(old: References, new: References) -> int:
    errors = (logprob_error(answer, new.answers[case]) for case, answer in old.answers.items())
    return sum(error > old.witness.tolerance for error in errors)
