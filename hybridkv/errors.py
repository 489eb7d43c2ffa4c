"""Errors whose message is the whole story: the CLI prints it, with no traceback."""


class HybridKVError(Exception):
    """The work could not be done. Exit code 3."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class UsageError(HybridKVError):
    """The arguments, or a file that they name, are wrong. Exit code 2."""


class EngineError(HybridKVError):
    """An engine or the router did not start, died, or refused a request. Exit code 3."""


class StartupCrash(EngineError):
    """An engine ended while it started, in a way that no check of its settings would end it."""
