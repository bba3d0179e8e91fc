"""This package has embedding tables with a row for any id, in this process or on
parameter servers.
"""
