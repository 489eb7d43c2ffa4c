"""Follows a watched request's state through every step, by fingerprints."""
