"""Each module is one command: a function that takes option groups and calls `run_check`.

To add a command, write such a function and list it in `COMMANDS` in main.py. diff.py is the
shortest example, and verify_transfer.py shows a check that starts or attaches to engines.

Every module here is imported for --help and for shell completion, so import what needs torch,
vLLM or scipy inside the function that runs the check.
"""
