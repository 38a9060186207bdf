"""What code uses, and modules: installed ones travel by name, the user's with code and state."""
