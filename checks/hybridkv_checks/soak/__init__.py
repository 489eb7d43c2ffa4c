"""`soak` sends a long mixed load through small pools, while it cuts the link and kills P."""
