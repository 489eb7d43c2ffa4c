"""Writes share.md, a bug report that holds nothing of users.

Nothing is scrubbed. A value gets in only under a listed key, and only if it passes that key's rule
in `rules`. Messages, hints, details and labels have no rule, so they never do.
"""

from hybridkv_checks.report.writers.share.page import share

__all__ = ["share"]
