"""Each Python name that the first release's manual showed still imports, and takes the same."""

import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hybridkv.host import host_environment
from tests.released.names import ATTRIBUTES, BUILT_BY_VLLM, all_names, signature_of

RELEASED = json.loads(Path(__file__).with_name("signatures.json").read_text())


@pytest.mark.parametrize("name", all_names())
def test_a_name_keeps_its_signature(name):
    now, released = signature_of(name), RELEASED[name]
    if now and released:
        # A further parameter at the end breaks no caller, as long as it has a default.
        now = re.sub(rf"^({re.escape(released[:-1])})(, \w+=(\(\)|[^,]+))+\)$", r"\1)", now)
    assert now == released


def has_attribute(cls, name):
    """An instance would need an engine, so its attributes are looked for in the constructors."""
    if hasattr(cls, name) or name in getattr(cls, "__dataclass_fields__", ()):
        return True
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    written = [c for c in constructors if inspect.isfunction(c) and "<" not in inspect.getfile(c)]
    return any(re.search(rf"self\.{name}\b", inspect.getsource(c)) for c in written)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_class_keeps_its_attributes(name):
    cls = pkgutil.resolve_name(name)
    assert [each for each in ATTRIBUTES[name].split() if not has_attribute(cls, each)] == []
    assert not has_attribute(cls, "no_such_attribute")


@pytest.mark.slow
def test_the_classes_that_engines_are_told_of_still_import():
    # Some of them patch vLLM as they are imported, so they get a process of their own.
    script = "import pkgutil, sys; [*map(pkgutil.resolve_name, sys.argv[1:])]"
    command = [sys.executable, "-c", script, *BUILT_BY_VLLM]
    subprocess.run(command, env=os.environ | host_environment(), check=True)
