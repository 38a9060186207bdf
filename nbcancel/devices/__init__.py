"""Worker processes that can be killed, and the session that owns them."""
