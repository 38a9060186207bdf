from .registry import Adapter


class DuckDBAdapter(Adapter):
    module = "duckdb"

    def install(self) -> None:
        pass
