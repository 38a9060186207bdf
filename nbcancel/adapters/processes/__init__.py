"""The processes that a step starts: recording them, marking them, and ending them."""
