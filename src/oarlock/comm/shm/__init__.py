"""The shared-memory transport, for CPU ranks on one Linux host. The loops are in `_native`."""
