"""A report as JUnit XML, Markdown and HTML. In each, what a user or a model wrote stays text."""
