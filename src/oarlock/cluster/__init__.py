"""The devices of a job and the links between them, as the planner prices them."""
