"""All that differs between vLLM's releases, what hybridkv needs of them, and their known bugs.

No other package asks for vLLM's version or tries two names. Importing this package imports nothing.
"""
