"""The exit codes that scripts rely on."""

from enum import IntEnum


class ExitCode(IntEnum):
    PASS = 0
    # Only ever a finding about the system under test, never a failure of hybridkv itself.
    FAIL = 1
    USAGE = 2
    INCONCLUSIVE = 3
    # `replay --bisect` gives this for INCONCLUSIVE, since `git bisect run` then skips the commit.
    SKIP = 125
    INTERRUPTED = 130
