"""What nbcancel knows about other libraries."""
