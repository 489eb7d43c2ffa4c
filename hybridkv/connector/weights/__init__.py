"""Which weights an engine holds, so that state moves only between equal ones."""
