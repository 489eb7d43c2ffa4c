"""Holds the comparisons of state that several commands share, and the findings that they lead
to.
"""
