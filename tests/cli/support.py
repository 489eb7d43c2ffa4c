import io
import json
from contextlib import redirect_stderr, redirect_stdout

from hybridkv_cli.main import main


def run_for_report(command, *words):
    """The exit code and the report. In this process, where engines share one import of vLLM."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as errors:
        code = main([command, "--json", *map(str, words)])
    assert out.getvalue() and "Traceback" not in errors.getvalue(), errors.getvalue()[-3000:]
    return code, json.loads(out.getvalue())
