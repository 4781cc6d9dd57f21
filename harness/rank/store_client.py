"""Posts or reads one value in torchrun's store: `store_client HOST PORT SECONDS KEY [VALUE]`.

A process of its own, since the one that judges never imports torch.
"""

import sys
from datetime import timedelta

from torch.distributed import TCPStore

if __name__ == "__main__":
    host, port, seconds, key, *value = sys.argv[1:]
    store = TCPStore(host, int(port), is_master=False, timeout=timedelta(seconds=float(seconds)))
    if value:
        store.set(key, value[0])
    print(store.get(key).decode())
