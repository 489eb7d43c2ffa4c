"""Sends a scenario to a deployment and judges it. `verify-transfer` and `sweep` stand on this."""
