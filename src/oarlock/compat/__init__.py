"""Paddle's static world: programs that users build call by call, and what runs them."""
