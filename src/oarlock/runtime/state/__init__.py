"""These modules keep the model's tensors sharded as the plan says, and give them values."""
