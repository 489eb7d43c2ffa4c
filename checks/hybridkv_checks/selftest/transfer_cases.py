"""Lists the set-ups in which `verify-transfer` is shown each of its faults."""

import random
import secrets
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from hybridkv.launch import Pair, PairConfig
from hybridkv_checks import verify_transfer
from hybridkv_checks.compare.audit import TransferAudit
from hybridkv_checks.report.records import Report
from hybridkv_checks.scenario.default import default_scenario
from hybridkv_checks.scenario.engines import Probes
from hybridkv_checks.scenario.records import Edges, Request, Round, random_tokens
from hybridkv_checks.scenario.runner import Way, run_round
from hybridkv_checks.scenario.workload import DEFAULT_MEMORY_BUDGET, Workload
from hybridkv_checks.selftest.cases import FaultCase, FaultSetup, drafting

_ANSWER_TOKENS = 16
_LONE = Workload(lengths=(40, 150, 200))
_CROWD = Workload(lengths=(300,) * 6, concurrency=6)
# These change weights, leases or connections. The others spoil only state under one run's salt.
_LINGERING = ("weights-drifted", "lease-expired-early", "failed-load-mishandled", "stale-peer")


def _cases(workload: Workload, faults: str) -> tuple[FaultCase, ...]:
    """The cases share their functions, so that one healthy run serves them all."""

    def check(pair: Pair) -> Report:
        return verify_transfer(pair, workload)

    def outputs(pair: Pair) -> object:
        return _greedy_answers(pair, workload)

    return tuple(FaultCase(name, check, outputs, name in _LINGERING) for name in faults.split())


def _greedy_answers(pair: Pair, workload: Workload) -> list[list[int] | None]:
    """Returns what a user would see, with None for an HTTP error or an abort."""
    salt, preempted = secrets.token_hex(8), []
    with closing(Probes(pair)) as probes:
        audit = TransferAudit(probes, DEFAULT_MEMORY_BUDGET)
        way = Way(probes.client("prefill"), probes.client("decode"))

        def fields(request: Request, tag: str) -> Mapping[str, Any]:
            if not request.preempt_at:
                return {}
            preempted.append(tag)
            return audit.watch(capture=False, tag=tag, preempt_at=request.preempt_at).fields

        answers = [
            sent.completion.token_ids if sent.completion else None
            for round_ in _rounds(workload, audit.edges)
            for sent in run_round(replace(round_, salt=salt), lambda _: way, fields)
        ]
        audit.release(preempted)
    return answers


def _rounds(workload: Workload, edges: Edges) -> list[Round]:
    rng = random.Random(workload.seed)
    if not workload.lengths:
        scenario = default_scenario(edges, rng)
        return [Round([scenario.singles]), *scenario.rounds]
    prompts = [random_tokens(rng, length, edges.vocab_size) for length in workload.lengths]
    requests = [[Request("", tokens, _ANSWER_TOKENS)] for tokens in prompts]
    return [Round(requests, workload.concurrency)]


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
    (
        *_cases(
            _LONE,
            "success-wrong-bytes block-list-mispair block-size-units layout-mismatch tp-reshard "
            "region-alias reused-block-race state-step-count state-delivered-twice "
            "decode-position-off late-logits-scaled transfer-bypassed failed-load-mishandled",
        ),
        *_cases(_CROWD, "lease-expired-early"),
        *_cases(_LONE, "stale-peer"),
    ),
)
# Only some traffic meets these faults, so they show that the default scenario has it.
_DEFAULT = FaultSetup(
    # The toy's own context has 16 blocks, which is too few for a long load.
    PairConfig(connector="bundled", vllm_args=("--max-model-len", "2048")),
    _cases(
        Workload(),
        "late-block-lost wrong-end-after-hit hit-of-other-tokens neighbour-cleared "
        "preempted-state-wiped",
    ),
)
_DRAFTING = FaultSetup(
    PairConfig(model="toy:qwen3.5", connector="bundled", vllm_args=drafting(1)),
    _cases(_LONE, "draft-layer-skipped draftless-step"),
)
# In bfloat16 the drift is no larger than the noise. The next healthy run shows that it was undone.
_PUSHING = FaultSetup(
    PairConfig(
        connector="bundled-push",
        vllm_args=("--dtype", "bfloat16"),
        prefill_args=("--max-num-batched-tokens", "64"),
    ),
    _cases(_LONE, "weights-drifted push-before-final push-write-lost"),
)
TRANSFER_SETUPS = (_UNEQUAL, _DEFAULT, _DRAFTING, _PUSHING)
