"""Describes an engine's cache pages, from a running engine or from a model with no weights."""
