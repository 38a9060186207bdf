"""Loading, settings and magics: puts the rest together."""
