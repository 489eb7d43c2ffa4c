"""Writes a report as JUnit XML, Markdown and HTML. What a user or a model wrote stays text."""
