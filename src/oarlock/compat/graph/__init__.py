"""Programs that users build call by call, as in Paddle's static mode."""
