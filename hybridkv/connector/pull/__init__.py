"""Pull mode: P holds finished state, and D reads it. Push mode builds on these classes."""
