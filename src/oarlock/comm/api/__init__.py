"""The public functions and classes check their arguments and call a group's transport."""
