"""The shared-memory transport serves CPU ranks on one Linux host. Its loops are in `_native`."""
