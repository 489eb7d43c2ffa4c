"""The options that commands share. Register a command that launches with `cls=EngineCommand`."""

import secrets
import shlex
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from hybridkv.connector_table import CHOICES
from hybridkv.errors import UsageError
from hybridkv.faults import FAULTS, planting
from hybridkv.launch import DEFAULT_CONNECTOR, DEFAULT_MODEL, PairConfig
from hybridkv.launch.planning.config import DEFAULT_STARTUP_TIMEOUT
from hybridkv.launch.planning.engine import TP_FLAG
from hybridkv.roles import engine_names
from hybridkv_checks.report import against
from hybridkv_cli import quantities
from hybridkv_cli.console import stderr

__all__ = ["DEFAULT_CONNECTOR", "DEFAULT_MODEL", "DEFAULT_STARTUP_TIMEOUT"]

_VLLM_ARGS = "hybridkv.vllm_args"
_RUNS = Path("reports/runs")


def _engine_option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel="Engines")


Model = Annotated[str, typer.Argument(metavar="[MODEL]", help="A hub name, a folder or toy:NAME.")]
Connector = Annotated[str, _engine_option("--connector", "NAME", f"{CHOICES}.")]
PrefillTp = Annotated[int, _engine_option("--prefill-tp", "N", "Prefill's tensor-parallel size.")]
DecodeTp = Annotated[int, _engine_option("--decode-tp", "N", "Decode's tensor-parallel size.")]
Prefills = Annotated[int | None, _engine_option("--prefills", "N", "So many prefill engines.")]
Decodes = Annotated[int | None, _engine_option("--decodes", "N", "So many decode engines.")]
PrefillTps = Annotated[
    str,
    _engine_option("--prefill-tp", "N[,N...]", "Prefill's tensor-parallel size, or each one's."),
]
DecodeTps = Annotated[
    str, _engine_option("--decode-tp", "N[,N...]", "Decode's tensor-parallel size, or each one's.")
]
PrefillArgs = Annotated[
    list[str] | None,
    _engine_option("--prefill-args", '"FLAGS"', "vllm serve flags for prefill alone."),
]
DecodeArgs = Annotated[
    list[str] | None,
    _engine_option("--decode-args", '"FLAGS"', "vllm serve flags for decode alone."),
]
Device = Annotated[
    str,
    _engine_option("--device", "NAME", "auto, cuda or cpu. auto takes the CPU if there is no GPU."),
]
Kernels = Annotated[
    str,
    _engine_option(
        "--kernels",
        "NAME",
        "On the CPU: torch, or vllm for its Triton kernels, interpreted (slow).",
    ),
]
StartupTimeout = Annotated[
    float, _engine_option("--startup-timeout", "SECONDS", "How long the engines may take to start.")
]
Plant = Annotated[
    str | None,
    _engine_option(
        "--plant", "FAULT[@ENGINE]", "Break the engines, or one. See `selftest --list`."
    ),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print the exact commands, and start nothing.")
]
Out = Annotated[
    Path | None,
    typer.Option(
        "--out", metavar="DIR", help=f"Where logs and reports go. Default: a new folder in {_RUNS}."
    ),
]
Against = Annotated[
    Path | None,
    typer.Option(
        "--against", metavar="FILE", help="An earlier report.json. Only errors that it lacks fail."
    ),
]
Share = Annotated[
    bool, typer.Option("--share", help="Also write share.md: a bug report with no users' data.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]


class EngineCommand(TyperCommand):
    """Sets aside what follows `--`, so that it is never taken for MODEL."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[_VLLM_ARGS] = tuple(args[cut + 1 :])
        try:
            return super().parse_args(ctx, args[:cut])
        except typer.TyperException as error:
            if error.message.startswith("No such option") and not getattr(
                error, "possibilities", None
            ):
                error.message += " (flags for vllm serve go after --)"
            raise

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[MODEL]", "[OPTIONS]", "[-- vllm serve flags]"]


def vllm_args(ctx: typer.Context) -> tuple[str, ...]:
    return tuple(ctx.meta.get(_VLLM_ARGS, ()))


def pair_config(
    ctx: typer.Context,
    *,
    prefill_args: list[str] | None = None,
    decode_args: list[str] | None = None,
    **fields: Any,
) -> PairConfig:
    """A `PairConfig` from the options as Typer gives them, and the flags after `--`."""
    return PairConfig(
        vllm_args=vllm_args(ctx),
        prefill_args=_split("--prefill-args", prefill_args),
        decode_args=_split("--decode-args", decode_args),
        **fields,
    )


def instances(**by_role: tuple[int | None, str]) -> dict[str, Any]:
    """The fields of a `PairConfig` for each role's count and its list of TP sizes."""
    fields: dict[str, Any] = {"engine_args": {}}
    for role, (count, text) in by_role.items():
        sizes = quantities.whole_numbers(f"--{role}-tp", text)
        count = len(sizes) if count is None else count
        if len(sizes) not in (1, count):
            raise UsageError(f"--{role}-tp has {len(sizes)} sizes, but --{role}s is {count}.")
        fields |= {f"{role}s": count, f"{role}_tp": sizes[0]}
        for name, size in zip(engine_names(role, len(sizes))[1:], sizes[1:], strict=True):
            fields["engine_args"][name] = (TP_FLAG, str(size))
    return fields


def is_given(ctx: typer.Context, parameter: str) -> bool:
    source = ctx.get_parameter_source(parameter)
    return source is not None and source.name == "COMMANDLINE"


def first_given(ctx: typer.Context, parameters: Iterable[str]) -> str | None:
    """As an option's name."""
    given = (name for name in parameters if name in ctx.params and is_given(ctx, name))
    return next((f"--{name.replace('_', '-')}" for name in given), None)


def with_plant(config: PairConfig, fault: str | None) -> PairConfig:
    if fault is None:
        return config
    config = planting(config, fault)
    known = FAULTS[fault.partition("@")[0]]
    stderr.print(f"Planting {fault}: {known.mechanism}")
    if needs := known.needs:
        stderr.print(f"It does nothing without {needs}.")
    return config


def load_baseline(
    path: Path | None, command: str, environment: dict[str, Any]
) -> against.Baseline | None:
    """Call before any engine starts, with as much of the environment as is known by then."""
    return None if path is None else against.load_baseline(path, command, environment)


def run_folder(out: Path | None, command: str) -> Path:
    """Create and return `out`, or a folder that no other run has."""
    folder = out or _RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{command}-{secrets.token_hex(3)}"
    try:
        folder.mkdir(parents=True, exist_ok=out is not None)
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise UsageError(
            f"Cannot make the folder {folder}: {reason}.", "Choose another with --out."
        ) from None
    return folder


def _split(option: str, values: list[str] | None) -> list[str]:
    try:
        return [word for value in values or () for word in shlex.split(value)]
    except ValueError as error:
        raise UsageError(f"Cannot split {option} into words: {str(error).lower()}.") from None
