"""Turns a function into a subcommand."""

from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand

from hybridkv_cli.options.engine import VLLM_ARGS_KEY, PassesFlags
from hybridkv_cli.options.groups import flattened, groups_of


def add_command(app: typer.Typer, command: Callable[..., None]) -> None:
    """Registers `scan_tables` as `scan-tables`. The function's docstring is its help."""
    groups = [parameter.group for parameter in groups_of(command).values()]
    starts_engines = any(issubclass(group, PassesFlags) for group in groups)
    app.command(cls=_EngineCommand if starts_engines else _Command)(flattened(command))


def as_switch(help_option: Any) -> Any:
    """Keeps Typer from showing `--help <bool>`, as if --help took a value."""
    if help_option is not None:
        help_option.metavar = ""
    return help_option


class _Command(TyperCommand):
    def get_help_option(self, ctx: Any) -> Any:
        return as_switch(super().get_help_option(ctx))


class _EngineCommand(_Command):
    """Sets aside what follows `--`, so that it is never taken for MODEL."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[VLLM_ARGS_KEY] = tuple(args[cut + 1 :])
        try:
            return super().parse_args(ctx, args[:cut])
        except typer.TyperException as error:
            has_suggestion = getattr(error, "possibilities", None)
            if error.message.startswith("No such option") and not has_suggestion:
                error.message += " (flags for vllm serve go after --)"
            raise

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [p.metavar or "" for p in self.params if p.param_type_name == "argument"]
        return [*arguments, "[OPTIONS]", "[-- vllm serve flags]"]
