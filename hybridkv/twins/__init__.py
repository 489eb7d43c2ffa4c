"""A twin is a small seeded model with the geometry of a real one, built from its config.json.

`layers.py` chooses the layers to keep, `shrinking.py` rewrites the config, and `traits.py` holds
the result against the original. `store.py` keeps twins, and `engine/` is all that needs vLLM.
"""

RECORD_FILE = "hybridkv-twin.json"
PLAIN_CONFIG_FORMAT = "hybridkv-plain"
