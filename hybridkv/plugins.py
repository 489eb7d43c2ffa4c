"""The general plugins, which every vLLM process loads once hybridkv is installed.

They change nothing in an engine that has no planted fault, no twin and no bundled connector.
"""

import os


def plant_faults() -> None:
    if os.environ.get("HYBRIDKV_PLANT"):
        from hybridkv.faults.plugin import register

        register()


def watch_weights() -> None:
    try:
        from hybridkv.connector.weights.plugin import register

        register()
    except (ImportError, AttributeError):
        # Another vLLM must still start. The connector warns if it has missed the load.
        return


def load_twins() -> None:
    try:
        from hybridkv.twins.engine.plugin import register

        register()
    except (ImportError, AttributeError):
        # Another vLLM must still start. It then refuses a twin's weights by their names.
        return
