"""Holds the report that every check ends in: its records, its files and its comparison with
another.
"""
