"""Takes each prompt's answer with no transfer and no cache, taken before the load begins."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from hybridkv.errors import EngineError
from hybridkv.launch import Deployment
from hybridkv_checks.soak.answers import Token, logprob_error, tolerance_for
from hybridkv_checks.soak.caller import Caller
from hybridkv_checks.soak.records import Calibration
from hybridkv_checks.soak.workload import Mix, SoakPrompt

# D gets so few that it preempts none. P's take other batches, so that their noise is measured.
_IN_FLIGHT = {"decode": 3, "prefill": 8}


@dataclass(frozen=True)
class References:
    answers: dict[SoakPrompt, list[Token]]
    witness: Calibration


def take_references(pair: Deployment, mix: Mix, timeout: float) -> References:
    def answers(role: str, cases: list[SoakPrompt]) -> list[list[Token]]:
        def ask(case: SoakPrompt) -> list[Token]:
            reply = caller.ask(case.tokens, case.new_tokens, {"cache_salt": secrets.token_hex(8)})
            if reply.ending != "answered":
                pair.raise_if_dead()
                raise EngineError(f"The {role} engine gave no reference. {reply.message}")
            return reply.tokens

        with (
            closing(Caller(pair, role, timeout)) as caller,
            ThreadPoolExecutor(_IN_FLIGHT[role]) as pool,
        ):
            return list(pool.map(ask, cases))

    controls = [mix.control(case) for case in mix.cases]
    with ThreadPoolExecutor(1) as beside:
        on_prefill = beside.submit(answers, "prefill", [*mix.cases, *controls])
        references = answers("decode", mix.cases)
    again, damaged = (on_prefill.result()[: len(controls)], on_prefill.result()[len(controls) :])
    noise = list(map(logprob_error, references, again))
    tolerance = tolerance_for(noise)
    caught = sum(error > tolerance for error in map(logprob_error, references, damaged))
    witness = Calibration(
        noise=max(noise), tolerance=tolerance, controls=len(controls), controls_caught=caught
    )
    return References(dict(zip(mix.cases, references, strict=True)), witness)
