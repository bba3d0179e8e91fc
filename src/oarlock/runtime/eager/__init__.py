"""In eager execution the user's Python runs, and each operator is sharded as it is called."""
