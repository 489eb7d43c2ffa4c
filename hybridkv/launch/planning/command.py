"""One process's command line."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Command:
    """`argv`, to be run with `env` on top of the launcher's own environment."""

    role: str
    argv: tuple[str, ...]
    env: Mapping[str, str]

    def shell(self) -> str:
        """The command as a POSIX shell reads it, with one variable or flag to a line."""
        lines = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        for index, word in enumerate(self.argv):
            if index == 0:
                lines.append(shlex.quote(word))
            elif word.startswith("--"):
                lines.append(f"  {shlex.quote(word)}")
            else:
                lines[-1] += f" {shlex.quote(word)}"
        return " \\\n".join(lines)

    def __str__(self) -> str:
        return self.shell()
