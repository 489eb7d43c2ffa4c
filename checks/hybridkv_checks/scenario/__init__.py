"""What the checks send, and the runs of those requests on engines."""
