"""Keeps torch's store from asking DNS for the name of each address, which takes 10 s where no server answers."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def without_dns() -> Iterator[None]:
    """Host names come from /etc/hosts alone. It has no effect unless the C library is glibc."""
    configure = getattr(ctypes.CDLL(None), "__nss_configure_lookup", lambda database, sources: None)
    configure(b"hosts", b"files")
    try:
        yield
    finally:
        configure(b"hosts", _usual_sources())


def _usual_sources() -> bytes:
    with suppress(OSError):
        if match := re.search(rb"^\s*hosts:([^#\n]+)", Path("/etc/nsswitch.conf").read_bytes(), re.MULTILINE):
            return match[1].strip()
    return b"files dns"
