"""`layout` shows the pages that vLLM plans, what a prompt moves, and the hazards."""
