"""This package trains on several ranks in eager mode: data parallelism, ZeRO and the loader."""
