"""Where state lies in each engine, and the plan and digests that follow from that."""
