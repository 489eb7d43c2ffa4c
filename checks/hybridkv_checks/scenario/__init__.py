"""This package makes what the checks send, and runs those requests on engines."""
