"""`diff` compares two saved captures."""
