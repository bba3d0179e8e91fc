"""Which device each rank should have, so that heavy traffic takes fast links."""
