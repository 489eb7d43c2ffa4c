"""The options that commands share, in groups: such as `engine`, `attach` and `output`.

A group is a dataclass, and each of its fields is one option. A command takes a whole group as one
parameter, beside options of its own, and may leave fields out:

    def soak(
        engine: EngineOptions,
        output: Annotated[OutputOptions, Without("against")],
        seed: Annotated[int, option("--seed", "N", "Chooses the prompts.")] = 0,
    ) -> None: ...

To give every command with a group a new option, add a field to that group.
"""

from hybridkv_cli.options.attach import AttachOptions, attach_option, attach_switch
from hybridkv_cli.options.engine import (
    Device,
    EngineOptions,
    ReplicatedEngineOptions,
    engine_option,
    engine_switch,
)
from hybridkv_cli.options.groups import OptionGroup, Without, option, switch
from hybridkv_cli.options.known_bugs import KnownBugOptions
from hybridkv_cli.options.output import OutputOptions
from hybridkv_cli.options.workload import WorkloadOptions, workload_option

__all__ = [
    "AttachOptions",
    "Device",
    "EngineOptions",
    "KnownBugOptions",
    "OptionGroup",
    "OutputOptions",
    "ReplicatedEngineOptions",
    "Without",
    "WorkloadOptions",
    "attach_option",
    "attach_switch",
    "engine_option",
    "engine_switch",
    "option",
    "switch",
    "workload_option",
]
