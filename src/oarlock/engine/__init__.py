"""Runs Paddle's static programs: the executor, the trainers and fleet."""
