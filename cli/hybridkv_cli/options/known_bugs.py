"""`--allow`, for the commands that can meet a known bug of vLLM."""

from dataclasses import dataclass
from typing import Annotated

from hybridkv_checks.scenario.workload import check_allowed
from hybridkv_cli.options.groups import OptionGroup, option


@dataclass(frozen=True, kw_only=True)
class KnownBugOptions(OptionGroup):
    allow: Annotated[
        list[str] | None,
        option(
            "--allow",
            "BUG",
            "Make this known bug of vLLM a warning, on the requests that meet its condition. "
            "Repeatable.",
        ),
    ] = None

    def allowed(self) -> tuple[str, ...]:
        check_allowed(names := tuple(dict.fromkeys(self.allow or ())))
        return names
