"""Checks whether this machine can run engines, and whether running ones can be reached."""

PARTS = ("versions", "devices", "environment", "ports", "nixl", "internals", "engines")
