"""Tells keys, tokens and passwords from other settings, by their names, and keeps them unseen."""

import re
import sys
from collections.abc import Sequence

from hybridkv.errors import UsageError

_MASK = "***"
# A bare "token" or "key" at the end is not enough: eos_token and sort_key are no secrets.
_NAME = (
    r"(?:(?:api|access|account|secret|private|master)[-_]?key(?:_id)?|secret|passw(?:or)?d"
    r"|(?:hf|hub|api|auth|access|bearer|probe|session|security|sas)[-_]?token|authorization"
    r"|(?<![\w-])token)"
)
_SECRET_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
# vLLM's parser takes the start of a flag's name for the whole, so those starts match too.
_FLAG = rf"--(?:api[-_]ke?|hf[-_]t(?:o|ok|oke)?|watermark[-_]c[a-z]*\.key|[\w.-]{{0,99}}{_NAME})"
_SECRET_FLAG = re.compile(_FLAG, re.IGNORECASE)
_QUOTED = r""""(?:[^"\\]|\\.)+"?|'[^']+'?"""
# The first group of each stays, and the rest is the secret.
_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<![\w-])({_FLAG}(?:=|\s+))(?:{_QUOTED}|[^\s-]\S*|(?<==)\S+)",
        rf"""({_NAME}\\?["']\s*:\s*\\?)(?:{_QUOTED})""",
        # This matches JSON whose quotes a shell has taken, a variable, or a URL's query.
        rf"""((?<=[{{,])\s*\w{{0,99}}{_NAME}\s*:\s*|{_NAME}=)(?!None\b)(?:{_QUOTED}|[^\s,}}&"']+)""",
        r"""(\bBearer\s+)[^\s"']{8,}""",
        r"""(://[^\s/:@"']*:)[^\s/"']+(?=@)""",
        r"""(https?://)[^\s/:@"']+(?=@)""",
    )
]
# The URL after these flags may leave its scheme out.
_URL_FLAGS = ("--prefill", "--decode", "--router")
_BARE_USER = re.compile(r"^(--\w+=)?[^/]+(?=@)")
_TOKEN_VARIABLE = re.compile(r"(?<!PER|EOS|BOS|PAD|UNK)_TOKEN$")
_WATERMARK_KEY = re.compile(r"""(\bkey\\?"?\s*:\s*\\?"?)\d+""")


def is_secret_variable(name: str, value: str) -> bool:
    is_named = _SECRET_NAME.search(name) or _TOKEN_VARIABLE.search(name)
    return bool(is_named) or masked(value) != value


def masked(text: str) -> str:
    """Puts stars for each secret that a flag, JSON, a variable, a header or a URL names as one."""
    for pattern in _IN_TEXT:
        text = pattern.sub(_starred, text)
    return _WATERMARK_KEY.sub(_starred, text) if "watermark" in text else text


def _starred(match: re.Match[str]) -> str:
    first = match[0][len(match[1])]
    quote = first if first in "\"'" else ""
    return f"{match[1]}{quote}{_MASK}{quote}"


def masked_words(words: Sequence[str]) -> list[str]:
    """Masks a command line. JSON stays JSON, unless a secret in it is a number."""
    shown, flag = [], ""
    for word in words:
        if word.startswith("--"):
            flag, equals, _ = word.partition("=")
            is_secret = equals and _SECRET_FLAG.fullmatch(flag)
            shown.append(f"{flag}={_MASK}" if is_secret else masked(word))
        elif _SECRET_FLAG.fullmatch(flag):
            shown.append(_MASK)
        else:
            is_watermark = flag.startswith("--watermark")
            shown.append(masked(_WATERMARK_KEY.sub(_starred, word) if is_watermark else word))
        if flag in _URL_FLAGS:
            shown[-1] = _BARE_USER.sub(rf"\1{_MASK}", shown[-1])
    return shown


def refuse_secrets(words: Sequence[str]) -> None:
    """Checks an engine's command line, which other users can read and which vLLM logs."""
    flag = ""
    for word, shown in zip(words, masked_words(words), strict=True):
        flag = word.partition("=")[0] if word.startswith("--") else flag
        # A template is code, in which these names are those of variables.
        if word != shown and flag != "--chat-template":
            raise UsageError(
                f"{flag} holds a secret, which the engine's log and the process list would show: "
                f"{shown}",
                "Give it in a variable or a file, or start the engines yourself and attach.",
            )


def hide_secrets_in_title() -> None:
    """Takes the secrets out of this process's line in `ps`. `sys.argv` keeps them."""
    if (shown := masked_words(sys.argv[1:])) != sys.argv[1:]:
        from setproctitle import setproctitle

        setproctitle(" ".join(["hybridkv", *shown]))
