"""Turns a matrix into what this machine will run: each row's pair, and its plain engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hybridkv.errors import HybridKVError, UsageError
from hybridkv.faults import planting
from hybridkv.faults.settings import PLANT_VARIABLE
from hybridkv.launch import Attached, PairConfig, PairPlan, find_gpus, plan_pair
from hybridkv.launch.planning.engine import DRAFTS_FLAG, user_flags
from hybridkv.launch.planning.models import SEEDED_PREFIXES
from hybridkv.launch.planning.planting import known_fault, planted_in
from hybridkv.roles import ENGINE_ROLES
from hybridkv.toys.recipe import POSITIONS
from hybridkv.transfer_config import KV_TRANSFER_FLAG
from hybridkv_checks import capacity
from hybridkv_checks.report.records import attached_environment, engine_settings
from hybridkv_checks.sweep.matrix import Matrix, Row
from hybridkv_checks.sweep.options import (
    DEFAULT_CONCURRENCY,
    TOY_MAX_TOKENS,
    TOY_QUESTIONS,
    SweepOptions,
)

_DRAFT_COUNTS = ("--per-request-spec-decode-metrics", "detailed")
_CONTEXT_FLAG = "--max-model-len"


@dataclass(frozen=True, kw_only=True)
class RowPlan:
    """`row` has the stand-in's name and no expected score where a toy takes the model's place.

    It has a `pair` and a `baseline`, or is `attached`, or `skipped`, or has an `error`.
    """

    row: Row
    stands_in_for: str | None = None
    pair: PairPlan | None = None
    baseline: PairPlan | None = None
    attached: Attached | None = None
    speculates: bool = False
    skipped: str | None = None
    error: HybridKVError | None = None

    @property
    def can_run(self) -> bool:
        return bool(self.pair or self.attached)

    @property
    def planted(self) -> str | None:
        return planted_in(self.pair.config) if self.pair else None

    @property
    def connector(self) -> str:
        if self.attached:
            return str(attached_environment(self.attached)["connector"])
        return self.pair.connector if self.pair else self.row.config.connector

    def settings(self) -> dict[str, Any]:
        """Returns what makes two runs' rows of one name the same row."""
        config = self.row.config
        if self.attached:
            known = attached_environment(self.attached)
            engines = {role: known[role] or {"tp": 0, "flags": []} for role in ENGINE_ROLES}
            return {"model": config.model, "connector": self.connector, **engines}
        return {
            "model": config.model,
            "connector": config.connector,
            "prefill": engine_settings(config, "prefill"),
            "decode": engine_settings(config, "decode"),
        }


@dataclass(frozen=True, kw_only=True)
class SweepPlan:
    """`options` has the defaults of this machine and these models filled in."""

    matrix: str
    task: str
    options: SweepOptions
    gpus: Sequence[str]
    rows: Sequence[RowPlan]
    unexpected_by: str | None = None
    """This is the option for which the rows lost their expected scores."""


def plan_sweep(matrix: Matrix | Attached, options: SweepOptions) -> SweepPlan:
    """Starts nothing. A row that is wrong raises its error only if no row can run."""
    if options.plant is not None:
        known_fault(options.plant.partition("@")[0])
    if isinstance(matrix, Attached):
        gpus: list[str] = []
        device = "cuda" if attached_environment(matrix)["device"] == "cuda" else "cpu"
        rows = [_attached_row(matrix, options)]
        matrix = Matrix(name="running engines", rows=[rows[0].row])
    else:
        gpus = find_gpus(options.device)
        device = "cuda" if gpus else "cpu"
        rows = [_plan_row(row, options, gpus) for row in matrix.rows]
    rows = [replace(row, row=_allowing(row.row, options.allow)) for row in rows]
    task = options.task or matrix.task
    changed_by = _departure(matrix, options)
    if not any(row.row.expected is not None for row in rows):
        changed_by = None
    elif changed_by:
        rows = [replace(row, row=replace(row.row, expected=None)) for row in rows]
    if all(row.error for row in rows):
        raise next(row.error for row in rows if row.error)

    options = replace(options, concurrency=options.concurrency or DEFAULT_CONCURRENCY[device])
    if task == matrix.task:
        own_length = None if all(row.stands_in_for for row in rows) else matrix.max_tokens
        options = replace(
            options,
            shots=matrix.shots if options.shots is None else options.shots,
            max_tokens=options.max_tokens or own_length,
        )
    if all(row.row.config.model.startswith(SEEDED_PREFIXES) for row in rows):
        options = replace(
            options,
            limit=options.limit or TOY_QUESTIONS,
            max_tokens=options.max_tokens or TOY_MAX_TOKENS,
        )
    return SweepPlan(
        matrix=matrix.name,
        task=task,
        options=options,
        gpus=gpus,
        rows=rows,
        unexpected_by=changed_by,
    )


def _allowing(row: Row, bugs: Sequence[str]) -> Row:
    return replace(row, allow=tuple(dict.fromkeys([*row.allow, *bugs])))


def _departure(matrix: Matrix, options: SweepOptions) -> str | None:
    """Returns the option that changes something which the matrix states of its expected scores."""
    changes = {
        "--task": options.task not in (None, matrix.task),
        "--shots": matrix.shots is not None and options.shots not in (None, matrix.shots),
        "--fixed-shots": bool(matrix.shots) and options.fixed_shots,
        "--max-tokens": matrix.max_tokens and options.max_tokens not in (None, matrix.max_tokens),
    }
    return next((option for option, changed in changes.items() if changed), None)


def _attached_row(engines: Attached, options: SweepOptions) -> RowPlan:
    engines.require("sweep", requests=True)
    if not engines.routes():
        raise UsageError("A sweep needs both --prefill and --decode.")
    if options.plant:
        raise UsageError("A fault can be planted only in engines that are launched for it.")
    if options.resume and engines.without_probe:
        raise UsageError("--resume needs the probe, which tells whether the engines are the same.")
    facts = [engines.info[name].facts for name in engines.names("decode")]
    return RowPlan(
        row=Row(name="attached", config=PairConfig(model=engines.served_model_name)),
        attached=engines,
        speculates=any(found and DRAFTS_FLAG in found.flags for found in facts),
    )


def _plan_row(row: Row, options: SweepOptions, gpus: Sequence[str]) -> RowPlan:
    plan = RowPlan(row=row)
    if row.stand_in and not gpus:
        toy = replace(row, config=replace(row.config, model=row.stand_in), expected=None)
        plan = RowPlan(row=toy, stands_in_for=row.config.model)
    try:
        config = replace(plan.row.config, device="cuda" if gpus else "cpu")
        if reason := capacity.too_few_gpus(config, gpus):
            return replace(plan, skipped=reason)
        config = replace(config, gpus=gpus[: capacity.gpus_to_take(config, len(gpus))])
        config = _with_whole_context(config)
        flags = user_flags(config, "decode").words()
        if speculates := any(word.startswith("--spec") for word in flags):
            config = replace(config, decode_args=(*_DRAFT_COUNTS, *config.decode_args))
        pair = replace(config, probe=True, router=True)
        pair_plan = plan_pair(planting(pair, options.plant) if options.plant else pair)
        pair_plan.check_weights()
        if reason := capacity.too_little_memory(pair_plan):
            return replace(plan, skipped=reason)
        baseline = plan_pair(_plain_engine(config))
        return replace(plan, pair=pair_plan, baseline=baseline, speculates=speculates)
    except HybridKVError as error:
        return replace(plan, error=error)


def _with_whole_context(config: PairConfig) -> PairConfig:
    """A toy's usual context is too short for a question with its shots."""
    is_given = any(_CONTEXT_FLAG in user_flags(config, name) for name in config.engines)
    if is_given or not config.model.startswith(SEEDED_PREFIXES):
        return config
    return replace(config, vllm_args=(*config.vllm_args, _CONTEXT_FLAG, str(POSITIONS)))


def _plain_engine(config: PairConfig) -> PairConfig:
    """Returns D as it would run with no connector, so that the transfer is the one difference."""
    return replace(
        config,
        one_engine=True,
        router=False,
        probe=False,
        port=None,
        prefill_tp=1,
        prefill_args=(),
        prefill_env={},
        vllm_args=(),
        decode_env={k: v for k, v in config.decode_env.items() if k != PLANT_VARIABLE},
        decode_args=user_flags(config, "decode").without(KV_TRANSFER_FLAG).words(),
    )
