"""How the kinds of value are pickled that need more than pickle does. ``by_type`` chooses."""
