"""The options for engines that hybridkv starts."""

import shlex
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Self

import typer

from hybridkv.connector_table import CHOICES
from hybridkv.errors import UsageError
from hybridkv.faults import FAULTS, planting
from hybridkv.launch import DEFAULT_CONNECTOR, DEFAULT_MODEL, PairConfig
from hybridkv.launch.planning.config import DEFAULT_STARTUP_TIMEOUT
from hybridkv.launch.planning.engine import TP_FLAG
from hybridkv.roles import engine_names
from hybridkv_cli.console import stderr
from hybridkv_cli.options import quantities
from hybridkv_cli.options.groups import OptionGroup, option, switch

# The parser leaves the words after `--` under this key of the context's `meta`.
VLLM_ARGS_KEY = "hybridkv.vllm_args"

_PANEL = "Engines that hybridkv starts"
engine_option = partial(option, panel=_PANEL)
engine_switch = partial(switch, panel=_PANEL)

Device = Annotated[
    str, engine_option("--device", "NAME", "cuda, cpu, or auto for the GPU if there is one.")
]


@dataclass(frozen=True, kw_only=True)
class PassesFlags(OptionGroup):
    """A command with such a group takes `vllm serve` flags after `--`."""

    vllm_args: tuple[str, ...] = ()
    """The words after `--`, which go to every engine."""

    @classmethod
    def from_command_line(cls, ctx: typer.Context, **values: Any) -> Self:
        return cls(vllm_args=ctx.meta[VLLM_ARGS_KEY], **values)


@dataclass(frozen=True, kw_only=True)
class FlagOptions(PassesFlags):
    """These are for a command that chooses its engines itself."""

    device: Device = "auto"


@dataclass(frozen=True, kw_only=True)
class EngineOptions(PassesFlags):
    """Describes one prefill and one decode engine.

    With running engines, all of these but MODEL and --connector are refused. A command with such
    options of its own declares them in a subclass.
    """

    model: Annotated[
        str,
        typer.Argument(
            metavar="[MODEL]",
            help="A Hugging Face name, a folder, toy:NAME for a tiny model with random weights, or "
            "twin:MODEL for a tiny one with MODEL's geometry.",
        ),
    ] = DEFAULT_MODEL
    connector: Annotated[str, engine_option("--connector", "NAME", f"{CHOICES}.")] = (
        DEFAULT_CONNECTOR
    )
    prefill_tp: Annotated[
        int, engine_option("--prefill-tp", "N", "Prefill's tensor-parallel (TP) size.")
    ] = 1
    decode_tp: Annotated[int, engine_option("--decode-tp", "N", "Decode's TP size.")] = 1
    prefill_args: Annotated[
        list[str] | None,
        engine_option("--prefill-args", '"FLAGS"', "vllm serve flags for prefill alone."),
    ] = None
    decode_args: Annotated[
        list[str] | None,
        engine_option("--decode-args", '"FLAGS"', "vllm serve flags for decode alone."),
    ] = None
    device: Device = "auto"
    kernels: Annotated[
        str,
        engine_option(
            "--kernels", "NAME", "On the CPU: torch, or vllm to interpret Triton kernels (slow)."
        ),
    ] = "torch"
    startup_timeout: Annotated[
        float, engine_option("--startup-timeout", "SECONDS", "How long they may take to start.")
    ] = DEFAULT_STARTUP_TIMEOUT
    plant: Annotated[
        str | None,
        engine_option(
            "--plant",
            "FAULT",
            "Break them on purpose, or one with FAULT@ENGINE. For the names, run\n\n"
            "`hybridkv selftest --list`.",
        ),
    ] = None
    dry_run: Annotated[
        bool, engine_switch("--dry-run", "Print their commands, and start nothing.")
    ] = False

    def config(self, **overrides: Any) -> PairConfig:
        """Returns the engines that the options describe, with no fault planted yet."""
        described = {
            "model": self.model,
            "connector": self.connector,
            **self._sizes(),
            "vllm_args": self.vllm_args,
            "prefill_args": _split("--prefill-args", self.prefill_args),
            "decode_args": _split("--decode-args", self.decode_args),
            "device": self.device,
            "kernels": self.kernels,
            "startup_timeout": self.startup_timeout,
        }
        return PairConfig(**described | overrides)

    def planted(self, config: PairConfig) -> PairConfig:
        """Adds the fault of --plant, if there is one, and tells the user what it does."""
        if self.plant is None:
            return config
        config = planting(config, self.plant)
        fault = FAULTS[self.plant.partition("@")[0]]
        stderr.paragraph(f"Planting {self.plant}: {fault.mechanism}")
        if fault.needs:
            stderr.paragraph(f"It does nothing without {fault.needs}.")
        return config

    def _sizes(self) -> dict[str, Any]:
        return {"prefill_tp": self.prefill_tp, "decode_tp": self.decode_tp}


@dataclass(frozen=True, kw_only=True)
class ReplicatedEngineOptions(EngineOptions):
    """Allows several engines of a role, so each TP option takes a list of sizes."""

    prefill_tp: Annotated[
        str,
        engine_option(
            "--prefill-tp", "N[,N...]", "Prefill's tensor-parallel (TP) size, or one per engine."
        ),
    ] = "1"  # type: ignore[assignment]
    decode_tp: Annotated[
        str, engine_option("--decode-tp", "N[,N...]", "Decode's TP size, or one per engine.")
    ] = "1"  # type: ignore[assignment]
    prefills: Annotated[
        int | None, engine_option("--prefills", "N", "The number of prefill engines.")
    ] = None
    decodes: Annotated[
        int | None, engine_option("--decodes", "N", "The number of decode engines.")
    ] = None

    def _sizes(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"engine_args": {}}
        for role, count, text in (
            ("prefill", self.prefills, self.prefill_tp),
            ("decode", self.decodes, self.decode_tp),
        ):
            sizes = quantities.whole_numbers(f"--{role}-tp", text)
            count = len(sizes) if count is None else count
            if len(sizes) not in (1, count):
                raise UsageError(f"--{role}-tp has {len(sizes)} sizes, but --{role}s is {count}.")
            fields |= {f"{role}s": count, f"{role}_tp": sizes[0]}
            for name, size in zip(engine_names(role, len(sizes))[1:], sizes[1:], strict=True):
                fields["engine_args"][name] = (TP_FLAG, str(size))
        return fields


def _split(flag: str, values: list[str] | None) -> list[str]:
    try:
        return [word for value in values or () for word in shlex.split(value)]
    except ValueError as error:
        raise UsageError(f"Cannot split {flag} into words: {str(error).lower()}.") from None
