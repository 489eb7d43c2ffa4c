"""Talks to engines, launched or attached: requests, the two legs of a transfer, and the probe."""
