"""This device's memory is the host's."""

from ..host import allocate, download, synchronize, upload

__all__ = ["allocate", "download", "synchronize", "upload"]
