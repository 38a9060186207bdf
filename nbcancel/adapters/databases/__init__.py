"""Adapters that interrupt a database's query, and leave its connection usable."""
