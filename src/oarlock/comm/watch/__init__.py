"""No silent hang: each rank keeps its calls and a heartbeat, and compares them with its peers."""
