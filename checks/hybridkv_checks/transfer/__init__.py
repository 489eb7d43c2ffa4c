"""`verify-transfer` sends a workload over each route, and has `compare` judge the evidence."""
