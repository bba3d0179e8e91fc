"""These modules turn a step's gradient shards into an update of the parameters."""
