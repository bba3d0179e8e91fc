"""Starting and supervising the ranks of one host. Nothing here imports torch."""
