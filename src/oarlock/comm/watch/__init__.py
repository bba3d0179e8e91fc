"""To prevent silent hangs, each rank records its calls, and compares them with its peers' calls."""
