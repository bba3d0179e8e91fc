"""The cost model predicts the time and the memory of a partitioned program."""
