"""Names in SQL statements."""


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
