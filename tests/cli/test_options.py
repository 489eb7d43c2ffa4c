"""A command takes dataclasses of options, and Typer sees a flat list."""

from dataclasses import dataclass
from typing import Annotated

import pytest
import typer

from hybridkv_cli.main import app, main
from hybridkv_cli.options import EngineOptions, Without, engine_switch, option
from hybridkv_cli.registration import add_command


@dataclass(frozen=True, kw_only=True)
class LoudEngineOptions(EngineOptions):
    is_loud: Annotated[bool, engine_switch("--loud", "Shout.")] = False


def parsed(*words):
    taken = []

    def try_it(
        engine: Annotated[LoudEngineOptions, Without("kernels")],
        seed: Annotated[int, option("--seed", "N", "Chooses.")] = 0,
    ):
        taken.extend([engine, seed])

    own = typer.Typer()
    add_command(own, try_it)
    own(list(words), standalone_mode=False)
    return taken


def test_a_group_holds_its_values_and_what_was_typed():
    engine, seed = parsed("--loud", "toy:granite", "--seed", "3", "--device", "auto", "--", "--x")
    assert (engine.model, engine.is_loud, seed) == ("toy:granite", True, 3)
    assert (engine.given, engine.vllm_args) == (("MODEL", "--device", "--loud"), ("--x",))
    assert parsed() == [LoudEngineOptions(), 0]


def test_an_option_that_is_left_out_is_refused():
    with pytest.raises(typer.TyperException, match="No such option: --kernels"):
        parsed("--kernels", "torch")


@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_help_shows_no_value_for_a_switch(command, capsys):
    assert main([*command.split(), "--help"]) == 0
    assert "<bool>" not in capsys.readouterr().out
