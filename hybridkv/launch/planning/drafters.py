"""Puts a folder in the place of a toy that --speculative-config names as its model."""

import json

from hybridkv.errors import UsageError
from hybridkv.launch.planning.engine import DRAFTS_FLAG
from hybridkv.launch.planning.flags import Flags
from hybridkv.launch.planning.models import TOY_PREFIX, Model
from hybridkv.toys.drafters import DRAFTER_NAMES, get_drafter


def with_toy_drafter(model: Model, flags: Flags) -> Flags:
    """Builds the drafter unless it is cached, which takes a moment."""
    drafts = flags.json_object(DRAFTS_FLAG)
    if not (name := str(drafts.get("model"))).startswith(TOY_PREFIX):
        return flags
    if (method := name.removeprefix(TOY_PREFIX)) not in DRAFTER_NAMES:
        known = " and ".join(TOY_PREFIX + one for one in DRAFTER_NAMES)
        raise UsageError(f"There is no toy drafter {name}.", f"The toy drafters are {known}.")
    if drafts.setdefault("method", method) != method:
        raise UsageError(f'{name} drafts by the method "{method}", and not "{drafts["method"]}".')
    drafts["model"] = str(get_drafter(method, model.text_config(flags)).build())
    return flags.without(DRAFTS_FLAG) | Flags.parse([DRAFTS_FLAG, json.dumps(drafts)])
