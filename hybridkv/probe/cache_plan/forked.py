"""An object in a forked process. vLLM's parallel groups give each pipeline stage its own."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class Forked:
    """Begins to make the object at once. Call `close` to end its process."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(make, theirs)
        )
        self._process.start()
        theirs.close()

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        self._pipe.send((method, args, kwargs))
        failure, result = self._pipe.recv()
        if failure:
            raise RuntimeError(failure)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _serve(self, make: Callable[[], object], pipe: Connection) -> None:
        self._pipe.close()
        try:
            made = make()
            while True:
                method, args, kwargs = pipe.recv()
                pipe.send((None, getattr(made, method)(*args, **kwargs)))
        except EOFError:
            return
        except Exception as error:
            traceback.print_exc()
            pipe.send((f"{type(error).__name__}: {error}", None))
            # The caller may have yet to send its first call, which needs an open pipe.
            pipe.recv()
