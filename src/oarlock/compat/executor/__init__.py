"""This package runs, distributes and saves the programs that users build."""
