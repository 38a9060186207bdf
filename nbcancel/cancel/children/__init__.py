"""The threads, tasks and processes that a step starts, and stopping them with it."""
