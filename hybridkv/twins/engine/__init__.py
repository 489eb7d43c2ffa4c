"""What builds and loads a twin, inside a process that has vLLM."""
