"""Stages a watched request's way through the prefix cache and an offloader, in the engine core."""
