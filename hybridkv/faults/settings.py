"""The variables by which an engine is told which fault to plant."""

# The variable names the fault to plant in an engine or, after the prefix, a file that does.
PLANT_VARIABLE = "HYBRIDKV_PLANT"
SWITCH_PREFIX = "@"
# A `kv_both` engine cannot tell which side it serves, and a planted fault must know.
ROLE_VARIABLE = "HYBRIDKV_PLANT_ROLE"
# The variable names the file in which engines count the firings of their fault.
FIRINGS_VARIABLE = "HYBRIDKV_PLANT_FIRINGS"
