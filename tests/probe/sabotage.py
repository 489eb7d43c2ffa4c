"""A vLLM plugin that makes one of the probe's hooks raise, as a release that it has not seen would.

The file that SABOTAGE names holds the hook's name. Writing another there also switches the probe
on again, which nothing else does, so that one pair serves for every hook.
"""

import functools
import os
from pathlib import Path

from hybridkv.probe.guard import Guard


@functools.cache
def load():
    target = Path(os.environ["SABOTAGE"])
    wrap, problems = Guard.wrap, {}

    def sabotaged(hook, name):
        with target.with_name("hooks").open("a") as hooks:
            print(name, file=hooks)

        def run(*args, **kwargs):
            if target.read_text() == name and not is_spared():
                raise KeyError(name)
            return hook(*args, **kwargs)

        return run

    def wrap_sabotaged(self, owner, method, **options):
        for moment in ("skip_if", "before", "after"):
            if hook := options.get(moment):
                options[moment] = sabotaged(hook, hook.__name__.strip("_"))
        return wrap(self, owner, method, **options)

    Guard.wrap = wrap_sabotaged
    Guard.problem = property(
        lambda _: problems.get(target.read_text()),
        lambda _, problem: problems.update({target.read_text(): problem}),
    )


def is_spared():
    """A first rank goes on, so it would wait for ever if the second left their barrier."""
    from vllm.distributed import parallel_state

    return parallel_state._TP is not None and parallel_state._TP.rank_in_group == 0
