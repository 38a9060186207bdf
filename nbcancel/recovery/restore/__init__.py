"""What a rollback mends or saves: files, databases, pools, the history and the cell's values."""
