"""A connector in whose engines the probe knows no family, as for a model that is new to it."""

from hybridkv.state import families
from tests.transfer.faulty_nixl import FaultyNixl

families._families = dict


class NoFamilies(FaultyNixl):
    pass
