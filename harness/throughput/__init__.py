"""Training rates, FLOP counts and devices' peak FLOPs, with the names and numbers of Lightning Fabric's."""

from harness.throughput._flops import measure_flops
from harness.throughput._monitor import ThroughputMonitor
from harness.throughput._peaks import get_available_flops
from harness.throughput._window import Throughput

__all__ = ["Throughput", "ThroughputMonitor", "get_available_flops", "measure_flops"]
