"""Every fault, by name."""

from hybridkv.faults.caches import CACHE_FAULTS
from hybridkv.faults.fault import Fault
from hybridkv.faults.lifetime import LIFETIME_FAULTS
from hybridkv.faults.tables import TABLE_FAULTS
from hybridkv.faults.transfer import TRANSFER_FAULTS

__all__ = ["FAULTS", "Fault"]

FAULTS: dict[str, Fault] = {
    fault.name: fault
    for fault in (*TRANSFER_FAULTS, *LIFETIME_FAULTS, *CACHE_FAULTS, *TABLE_FAULTS)
}
