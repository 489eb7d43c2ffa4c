from hybridkv_checks import Finding
from hybridkv_checks.hunt.case import case_of
from hybridkv_checks.hunt.script import Piece, Script, Turn, Wave
from hybridkv_checks.hunt.setups import Setup

SETUP = Setup(model="toy:gemma3", connector="nixl")
FINDING = Finding.of("transfer-mismatch", "It differs.", where={"part": "conv.B"})


def turn(length, seed=0, **fields):
    return Turn(prompt=(Piece(seed=seed, length=length),), **fields)


def script_of(*turns, **fields):
    return Script(rounds=(Wave(conversations=tuple((one,) for one in turns), **fields),))


def case(setup=SETUP, script=None, finding=FINDING):
    return case_of(setup, script or script_of(turn(79)), finding, "0.36.0")
