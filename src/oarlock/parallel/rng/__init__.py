"""These modules decide which random numbers the ranks share, and which each draws for itself."""
