"""The options that point a command at running engines, in place of launching any."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from hybridkv.errors import EngineError, UsageError
from hybridkv.launch import Attached, attach
from hybridkv.probe.settings import TOKEN_VARIABLE
from hybridkv_checks.report.files import remove_report
from hybridkv_checks.text_files import read_text
from hybridkv_cli import options

API_KEY_VARIABLE = "VLLM_API_KEY"
_MAX_TOKEN_BYTES = 64 << 10
_NEED_URLS = ("router", "api_key", "ca_file", "token_file", "http_only", "watch")
_NEED_A_LAUNCH = (
    *("prefills", "decodes", "prefill_tp", "decode_tp", "prefill_args", "decode_args", "device"),
    *("kernels", "startup_timeout", "plant", "dry_run"),
)


def option(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel="Running engines")


Prefill = Annotated[
    list[str] | None, option("--prefill", "URL", "Check this prefill engine. Repeatable.")
]
Decode = Annotated[
    list[str] | None, option("--decode", "URL", "Check this decode engine. Repeatable.")
]
Router = Annotated[str | None, option("--router", "URL", "The router or front end before them.")]
ApiKey = Annotated[
    str | None, option("--api-key", "KEY", f"Their key. Default, and safer: ${API_KEY_VARIABLE}.")
]
CaFile = Annotated[Path | None, option("--ca-file", "FILE", "Who signed their certificates (PEM).")]
TokenFile = Annotated[
    Path | None, option("--token-file", "FILE", f"The probe's token. Default: ${TOKEN_VARIABLE}.")
]
HttpOnly = Annotated[
    bool, option("--http-only", None, "Use no probe, and accept a verdict with state unchecked.")
]


def running_engines(ctx: typer.Context, *launch_only: str) -> Attached | None:
    """Those that the command's options name, or None if it is to launch its own.

    A command declares the options above under their own names, and they are read from `ctx`.
    `launch_only` are further parameters of its own that make no sense with running engines.
    """
    given = ctx.params
    if not (given.get("prefill") or given.get("decode")):
        if stray := options.first_given(ctx, _NEED_URLS):
            raise UsageError(f"{stray} is for running engines.", "Give --prefill URL --decode URL.")
        return None
    stray = options.first_given(ctx, (*_NEED_A_LAUNCH, *launch_only))
    if stray or options.vllm_args(ctx):
        raise UsageError(
            f"{stray or 'What follows --'} is for engines that hybridkv starts, and these run "
            "already.",
            "To add the probe to an engine, see `hybridkv serve --probe --dry-run`.",
        )
    try:
        return attach(
            given["prefill"] or (),
            given["decode"] or (),
            router=given.get("router"),
            model=given["model"] if options.is_given(ctx, "model") else None,
            api_key=key_of(given.get("api_key")),
            ca_file=given.get("ca_file"),
            probe_token=token_in(given.get("token_file")),
            connector=given["connector"] if options.is_given(ctx, "connector") else None,
            http_only=bool(given.get("http_only")),
        )
    except EngineError:
        # An earlier pass must not be taken for this run's.
        if (out := given.get("out")) and Path(out).is_dir():
            remove_report(Path(out), keep=given.get("against") and Path(given["against"]))
        raise


def key_of(api_key: str | None) -> str | None:
    return api_key or os.environ.get(API_KEY_VARIABLE)


def token_in(token_file: str | Path | None) -> str | None:
    token = read_text(Path(token_file), _MAX_TOKEN_BYTES).strip() if token_file else None
    if token == "":
        raise UsageError(f"--token-file {token_file} is empty.")
    return token
