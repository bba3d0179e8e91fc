"""Parameter servers hold the tables, and add up what the trainers send."""
