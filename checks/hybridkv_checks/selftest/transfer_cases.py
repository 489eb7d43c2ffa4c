"""Lists the set-ups in which `verify-transfer` is shown each transfer fault."""

import random
import secrets
from contextlib import closing

from hybridkv.client.engine import EngineClient
from hybridkv.faults.transfer import TRANSFER_FAULTS
from hybridkv.launch import Pair, PairConfig
from hybridkv_checks import verify_transfer
from hybridkv_checks.report.records import Report
from hybridkv_checks.scenario.records import Request, Round, random_tokens
from hybridkv_checks.scenario.runner import Way, run_round
from hybridkv_checks.scenario.workload import Workload
from hybridkv_checks.selftest.cases import FaultCase, FaultSetup, drafting

_NEEDS_DRAFTS = "draft-layer-skipped"
_NEED_PUSH = [fault.name for fault in TRANSFER_FAULTS if fault.connectors == ("bundled-push",)]
_ANSWER_TOKENS = 16
_LONE = Workload(lengths=(40, 150, 200))
_CROWD = Workload(lengths=(300,) * 6, concurrency=6)


def _case(fault: str, workload: Workload) -> FaultCase:
    def check(pair: Pair) -> Report:
        return verify_transfer(pair, workload)

    return FaultCase(fault, check, lambda pair: _greedy_answers(pair, workload))


def _greedy_answers(pair: Pair, workload: Workload) -> list[list[int] | None]:
    """Returns what a user would see, with None for an HTTP error."""
    rng = random.Random(workload.seed)
    prompts = [random_tokens(rng, n, pair.plan.vocab_size or 0) for n in workload.lengths]

    requests = [[Request("", tokens, _ANSWER_TOKENS)] for tokens in prompts]
    round_ = Round(requests, workload.concurrency, salt=secrets.token_hex(8))
    with (
        closing(EngineClient(pair, "prefill")) as prefill,
        closing(EngineClient(pair, "decode")) as decode,
    ):
        answers = run_round(round_, lambda _: Way(prefill, decode))
    return [sent.completion.token_ids if sent.completion else None for sent in answers]


_UNEQUAL = FaultSetup(
    PairConfig(
        model="toy:falcon-h1",
        connector="bundled",
        decode_tp=2,
        vllm_args=("--max-model-len", "512"),
        # The crowd overfills P's pool, and a lease that nobody takes up must not clog it for long.
        prefill_args=(
            *("--num-gpu-blocks-override", "24"),
            *("--kv-transfer-config", '{"kv_connector_extra_config": {"lease_seconds": 2}}'),
        ),
        decode_args=("--block-size", "128"),
    ),
    tuple(
        _case(fault.name, _CROWD if fault.name == "lease-expired-early" else _LONE)
        for fault in TRANSFER_FAULTS
        if fault.name != _NEEDS_DRAFTS and fault.name not in _NEED_PUSH
    ),
)
_DRAFTING = FaultSetup(
    PairConfig(model="toy:qwen3.5", connector="bundled", vllm_args=drafting(1)),
    (_case(_NEEDS_DRAFTS, _LONE),),
)
_PUSHING = FaultSetup(
    PairConfig(connector="bundled-push", prefill_args=("--max-num-batched-tokens", "64")),
    tuple(_case(fault, _LONE) for fault in _NEED_PUSH),
)
TRANSFER_SETUPS = (_UNEQUAL, _DRAFTING, _PUSHING)
