"""Runs, distributes and saves the programs that users build."""
