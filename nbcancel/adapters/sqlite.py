from .registry import Adapter


class SqliteAdapter(Adapter):
    module = "sqlite3"

    def install(self) -> None:
        pass
