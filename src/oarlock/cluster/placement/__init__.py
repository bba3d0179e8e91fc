"""Placement chooses each rank's device, so that heavy traffic takes fast links."""
