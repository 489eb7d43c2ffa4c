"""What P and D tell each other beside the state: tickets, leases and the side channel."""
