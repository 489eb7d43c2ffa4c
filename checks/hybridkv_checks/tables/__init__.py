"""`scan-tables` judges the tables that kernels read against who owns each block."""
