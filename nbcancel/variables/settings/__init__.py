"""What the notebook has set in the interpreter and in libraries, random states included."""
