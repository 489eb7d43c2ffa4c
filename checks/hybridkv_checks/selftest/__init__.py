"""`selftest` plants each fault in real engines, and sees which check catches it."""
