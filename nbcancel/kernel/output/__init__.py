"""A cell's output: sending to it from any thread, adding to it without harm, and pacing it."""
