"""From what the user asks for to exact commands. Nothing here starts an engine."""
