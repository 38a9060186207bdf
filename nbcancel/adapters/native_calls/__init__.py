"""What adapters share to stop a thread that is blocked in a library's native code."""
