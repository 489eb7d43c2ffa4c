"""The options that point a command at running engines, in place of starting any."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from hybridkv.errors import UsageError
from hybridkv.probe.settings import TOKEN_VARIABLE
from hybridkv_checks.text_files import read_text
from hybridkv_cli.options.groups import OptionGroup, option, switch

_API_KEY_VARIABLE = "VLLM_API_KEY"
_MAX_TOKEN_BYTES = 64 << 10

_PANEL = "Engines that are already running"
attach_option = partial(option, panel=_PANEL)
attach_switch = partial(switch, panel=_PANEL)


@dataclass(frozen=True, kw_only=True)
class AttachOptions(OptionGroup):
    """Says where the running engines are, and how to talk to them.

    Without an engine's URL, all of these are refused. A command with such options of its own
    declares them in a subclass.
    """

    prefill: Annotated[
        list[str] | None, attach_option("--prefill", "URL", "A prefill engine. Repeat it for more.")
    ] = None
    decode: Annotated[
        list[str] | None, attach_option("--decode", "URL", "A decode engine. Repeat it for more.")
    ] = None
    router: Annotated[
        str | None, attach_option("--router", "URL", "The router in front of them.")
    ] = None
    api_key: Annotated[
        str | None,
        attach_option("--api-key", "KEY", f"Their API key. It is safer in ${_API_KEY_VARIABLE}."),
    ] = None
    ca_file: Annotated[
        Path | None, attach_option("--ca-file", "FILE", "The CA of their TLS certificates, as PEM.")
    ] = None
    token_file: Annotated[
        Path | None,
        attach_option(
            "--token-file",
            "FILE",
            f"The token of the probe, which lets hybridkv read their cache. "
            f"Default: ${TOKEN_VARIABLE}.",
        ),
    ] = None
    http_only: Annotated[
        bool, attach_switch("--http-only", "Use no probe, and accept that state is not checked.")
    ] = False

    def key(self) -> str | None:
        return self.api_key or os.environ.get(_API_KEY_VARIABLE)

    def probe_token(self) -> str | None:
        if self.token_file is None:
            return None
        token = read_text(self.token_file, _MAX_TOKEN_BYTES).strip()
        if not token:
            raise UsageError(f"--token-file {self.token_file} is empty.")
        return token
