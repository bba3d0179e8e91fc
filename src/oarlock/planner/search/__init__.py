"""The search lists parallel configs, prunes them, and chooses among the finalists."""
