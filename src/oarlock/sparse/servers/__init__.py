"""Parameter servers: they hold the tables, and add up what the trainers send."""
