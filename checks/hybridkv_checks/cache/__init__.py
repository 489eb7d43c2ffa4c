"""`verify-cache`: one engine's prefix cache and offloader, held to the three rules."""
