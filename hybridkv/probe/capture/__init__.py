"""Follows watched requests, and copies their state at each stage of a transfer."""
