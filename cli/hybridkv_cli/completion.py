"""`hybridkv completion` prints scripts that hand the line to hybridkv, and answers them.

Typer's own script for bash cannot complete a word with a colon, such as toy:granite.
"""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal

import typer

from hybridkv.connector_table import CARRIERS, OFFLOAD_SUFFIX
from hybridkv.faults import FAULTS
from hybridkv.launch.planning.models import TOY_PREFIX
from hybridkv.toys import TOY_NAMES
from hybridkv_checks.doctor import PARTS

# Where hybridkv has no candidate, each shell falls back on file names.
_SCRIPTS = {
    "bash": """\
_hybridkv() {
  local line=${COMP_LINE:0:COMP_POINT}
  mapfile -t COMPREPLY < <(hybridkv completion bash --line="$line" --word="$2" 2>/dev/null)
}
complete -o default -F _hybridkv hybridkv""",
    "zsh": """\
#compdef hybridkv
_hybridkv() {
  local line="${(j: :)words[1,CURRENT-1]} $PREFIX"
  local -a found=(${(f)"$(hybridkv completion zsh --line="$line" 2>/dev/null)"})
  compset -P '--[^=]#='
  if (( $#found )); then _describe hybridkv found; else _files; fi
}
if [[ $funcstack[1] == _hybridkv ]]; then _hybridkv; else compdef _hybridkv hybridkv; fi""",
    "fish": """\
function __hybridkv_complete
    set -l line (commandline -cp | string collect)
    set -l word (commandline -ct)
    set -l found (hybridkv completion fish --line="$line" --word="$word" 2>/dev/null)
    if set -q found[1]
        printf '%s\\n' $found
    else
        __fish_complete_path "$word"
    end
end
complete --command hybridkv --no-files --arguments '(__hybridkv_complete)'""",
}
# A key is a parameter's metavar or name, and holds in whichever command has that parameter.
_VALUES: dict[str, Iterable[str]] = {
    **dict.fromkeys(("model", "--model"), tuple(TOY_PREFIX + name for name in TOY_NAMES)),
    "--plant": FAULTS,
    "--connector": [name + more for name in CARRIERS for more in ("", OFFLOAD_SUFFIX)],
    "PART": PARTS,
    "--device": ("auto", "cuda", "cpu"),
    "--kernels": ("torch", "vllm"),
    "--role": ("prefill", "decode"),
}


def completion(
    ctx: typer.Context,
    shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument(metavar="SHELL")],
    line: Annotated[str | None, typer.Option("--line", hidden=True)] = None,
    word: Annotated[str | None, typer.Option("--word", hidden=True)] = None,
) -> None:
    """Print the tab completion script for bash, zsh or fish.

    To try it in bash or zsh: eval "$(hybridkv completion bash)"
    """
    if line is None:
        print(_SCRIPTS[shell])
        return
    *earlier, begun = _split(line)
    if begun.startswith("--") and "=" in begun:
        option, _, begun = begun.partition("=")
        earlier.append(option)
    for value, help in _candidates(ctx.find_root(), earlier[1:], begun).items():
        if not value.startswith(begun):
            continue
        # The shell replaces `word`: bash starts it after a colon, and fish before an equals sign.
        if word is not None:
            value = word + value.removeprefix(begun)
        if shell == "zsh":
            value = value.replace(":", "\\:")
        separator = {"bash": "", "zsh": ":", "fish": "\t"}[shell]
        print(f"{value}{separator}{' '.join(help.split())}" if separator and help else value)


def _split(line: str) -> list[str]:
    """The last word is the one being typed. It may be empty, or lack its closing quote."""
    for closing in ("", '"', "'"):
        with suppress(ValueError):
            *earlier, begun = shlex.split(f"{line}.{closing}")
            return [*earlier, begun[:-1]]
    return [""]


def _candidates(root: Any, earlier: list[str], begun: str) -> dict[str, str]:
    """Returns what may follow the words `earlier`, each with its description."""
    commands = {name: c for name, c in root.command.commands.items() if not c.hidden}
    if not earlier and not begun.startswith("-"):
        return {name: command.get_short_help_str(80) for name, command in commands.items()}
    command = commands.get(earlier[0]) if earlier else root.command
    if command is None or "--" in earlier:
        return {}
    parameters = [p for p in command.get_params(root) if not p.hidden]
    arguments = [p for p in parameters if p.param_type_name == "argument"]
    options = {n: p for p in parameters if p not in arguments for n in (*p.opts, *p.secondary_opts)}
    words = iter(earlier[1:])
    for word in words:
        if not word.startswith("-"):
            arguments = arguments[1:]
        elif word in options and not options[word].is_flag and next(words, None) is None:
            return _values(options[word])
    if begun.startswith("-") or not arguments:
        return {name: option.help or "" for name, option in options.items()}
    return _values(arguments[0])


def _values(parameter: Any) -> dict[str, str]:
    known = _VALUES.get(parameter.metavar) or _VALUES.get(parameter.opts[0], ())
    return dict.fromkeys(map(str, parameter.type_descriptor.choices or known), "")
