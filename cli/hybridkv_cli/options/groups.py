"""Declares options, and lets a command take a dataclass of them as one parameter.

Typer knows only flat signatures, so `flattened` gives it one.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Self, get_args, get_origin

import typer
from typer.models import ArgumentInfo


def option(flag: str, metavar: str, help: str, panel: str | None = None) -> Any:
    """Declares an option with a value. `panel` is the heading above it in --help."""
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel)


def switch(flag: str, help: str, panel: str | None = None) -> Any:
    """Declares an option with no value."""
    return option(flag, "", help, panel)


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """Each field that is `Annotated` with `option` or `switch` is one option."""

    given: tuple[str, ...] = ()
    """The options of this group that the user typed, such as "--device" or "MODEL"."""

    @classmethod
    def from_command_line(cls, ctx: typer.Context, **values: Any) -> Self:
        return cls(**values)

    def given_except(self, *allowed: str) -> list[str]:
        return [flag for flag in self.given if flag not in allowed]


class Without:
    """Names the fields of a group that a command does not offer. They keep their defaults."""

    def __init__(self, *names: str) -> None:
        self.names = names


@dataclass(frozen=True)
class GroupParameter:
    """A command's parameter that is a group, with the options that the command offers of it."""

    group: type[OptionGroup]
    options: list[inspect.Parameter]

    def take(self, ctx: typer.Context, values: dict[str, Any]) -> OptionGroup:
        """Builds the group, and removes its options from `values`."""
        own = {each.name: values.pop(each.name) for each in self.options}
        given = tuple(_flag(each) for each in self.options if _was_typed(ctx, each.name))
        return self.group.from_command_line(ctx, given=given, **own)


def groups_of(command: Callable[..., None]) -> dict[str, GroupParameter]:
    """Returns those parameters of a command's function that are groups, by name."""
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        kind, marks = _unwrapped(parameter.annotation)
        if inspect.isclass(kind) and issubclass(kind, OptionGroup):
            left_out = [name for mark in marks for name in mark.names]
            groups[name] = GroupParameter(kind, _options_of(kind, left_out))
    return groups


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """Returns `command` as Typer wants it, with each group's options in place of the group."""
    groups = groups_of(command)
    if not groups:
        return command
    parameters = [_keyword("ctx", typer.Context)]
    for name, parameter in inspect.signature(command).parameters.items():
        if name in groups:
            parameters += groups[name].options
        else:
            parameters.append(_keyword(name, parameter.annotation, parameter.default))

    @functools.wraps(command)
    def flat(ctx: typer.Context, **values: Any) -> None:
        built = {name: group.take(ctx, values) for name, group in groups.items()}
        command(**built, **values)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {each.name: each.annotation for each in parameters}
    return flat


def _options_of(group: type[OptionGroup], left_out: Iterable[str]) -> list[inspect.Parameter]:
    options = {
        field.name: _keyword(field.name, field.type, field.default)
        for field in fields(group)
        if get_origin(field.type) is Annotated
    }
    for name in left_out:
        del options[name]
    return list(options.values())


def _keyword(name: str, kind: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _unwrapped(annotation: Any) -> tuple[Any, list[Any]]:
    """Splits `Annotated[kind, *marks]`. Any other type has no marks."""
    if get_origin(annotation) is not Annotated:
        return annotation, []
    kind, *marks = get_args(annotation)
    return kind, marks


def _flag(parameter: inspect.Parameter) -> str:
    _, (declared,) = _unwrapped(parameter.annotation)
    # Within `Annotated`, Typer keeps an option's first flag in `default`.
    return parameter.name.upper() if isinstance(declared, ArgumentInfo) else declared.default


def _was_typed(ctx: typer.Context, name: str) -> bool:
    source = ctx.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
