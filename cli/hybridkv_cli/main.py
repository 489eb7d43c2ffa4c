"""The `hybridkv` command: its subcommands, and how each outcome becomes an exit code."""

import errno
import importlib.metadata
import itertools
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from hybridkv.errors import HybridKVError, UsageError
from hybridkv.secrecy import hide_secrets_in_title, masked
from hybridkv_cli.commands.diff import diff
from hybridkv_cli.commands.doctor import doctor
from hybridkv_cli.commands.hunt import hunt
from hybridkv_cli.commands.layout import layout
from hybridkv_cli.commands.replay import replay
from hybridkv_cli.commands.scan_tables import scan_tables
from hybridkv_cli.commands.selftest import selftest
from hybridkv_cli.commands.serve import serve
from hybridkv_cli.commands.soak import soak
from hybridkv_cli.commands.sweep import sweep
from hybridkv_cli.commands.verify_cache import verify_cache
from hybridkv_cli.commands.verify_transfer import verify_transfer
from hybridkv_cli.completion import completion
from hybridkv_cli.console import ProgressHandler, print_error, stderr, stdout
from hybridkv_cli.exit_codes import ExitCode
from hybridkv_cli.options.output import set_earlier_report_aside
from hybridkv_cli.registration import add_command, as_switch

__all__ = ["ExitCode", "app", "main", "run"]

# --help lists the commands in this order.
COMMANDS = (
    verify_transfer,
    verify_cache,
    scan_tables,
    sweep,
    soak,
    hunt,
    replay,
    serve,
    layout,
    diff,
    selftest,
    doctor,
    completion,
)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ONLY_PRINTING = frozenset({"--help", "-h", "--version", "--dry-run", "--list"})


class _Group(TyperGroup):
    def get_help_option(self, ctx: Any) -> Any:
        return as_switch(super().get_help_option(ctx))

    def invoke(self, ctx: Any) -> Any:
        # Typer would turn some of these errors into exit code 1, which means "fail".
        try:
            return super().invoke(ctx)
        except (typer.Exit, typer.TyperException):
            raise
        except (KeyboardInterrupt, typer.Abort):
            stderr.print("Interrupted.")
            code = ExitCode.INTERRUPTED
        except HybridKVError as error:
            print_error(error.message, error.hint)
            code = ExitCode.USAGE if isinstance(error, UsageError) else ExitCode.INCONCLUSIVE
        except BrokenPipeError:
            code = ExitCode.INCONCLUSIVE
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                print_error(f"Cannot write {error.filename or 'the output'}: {error.strerror}.")
            else:
                stderr.print(masked(traceback.format_exc()), end="")
                print_error("hybridkv failed unexpectedly, so nothing was checked.")
            code = ExitCode.INCONCLUSIVE
        raise typer.Exit(code)


app = typer.Typer(
    cls=_Group,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in COMMANDS:
    add_command(app, _command)


def _print_version(wanted: bool) -> None:
    if wanted:
        stdout.print(f"hybridkv {importlib.metadata.version('hybridkv')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            metavar="",
            callback=_print_version,
            is_eager=True,
            help="Show the version.",
        ),
    ] = False,
) -> None:
    """Check the cache state that vLLM moves from prefill (P) to decode (D) engines.

    Start with `hybridkv verify-transfer`, which needs no GPU and no model.
    If engines do not start, run `hybridkv doctor`.

    Exit codes: 0 pass, 1 fail, 2 bad usage, 3 could not check, 130 interrupted.
    """


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, given without the program's name, and returns its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    own = list(itertools.takewhile(lambda word: word != "--", words))
    writes_report = own[:1] != ["serve"] and _ONLY_PRINTING.isdisjoint(own)
    try:
        # This comes first, so that no refusal, crash or kill leaves an earlier pass standing.
        if writes_report:
            set_earlier_report_aside(own)
        code = _invoke(words)
        if code == ExitCode.USAGE and not writes_report:
            set_earlier_report_aside(own)
    except UsageError as error:
        print_error(error.message, error.hint)
        return ExitCode.USAGE
    is_bisecting = own[:1] == ["replay"] and "--bisect" in own
    return ExitCode.SKIP if is_bisecting and code == ExitCode.INCONCLUSIVE else code


def _invoke(words: list[str]) -> int:
    try:
        typer.main.get_command(app).main(args=words, prog_name="hybridkv")
    except SystemExit as stop:
        return int(stop.code or ExitCode.PASS)
    return ExitCode.PASS


def run() -> None:
    """Runs as the console script. SIGTERM and SIGHUP unwind it as Ctrl-C does."""
    hide_secrets_in_title()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Scripts start background jobs with SIGINT ignored; only nohup's wish is respected.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    twins = logging.getLogger("hybridkv.twins")
    twins.addHandler(ProgressHandler())
    twins.setLevel(logging.INFO)
    twins.propagate = False
    code = main()
    try:
        sys.stdout.flush()
    except OSError as error:
        if not isinstance(error, BrokenPipeError) and code in (ExitCode.PASS, ExitCode.FAIL):
            print_error(f"Cannot write the output: {error.strerror}.")
            code = ExitCode.INCONCLUSIVE
        # Python would try again on its way out, and complain.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)
