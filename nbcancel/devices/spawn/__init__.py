"""Starting a worker, and ending it with all its descendants."""
