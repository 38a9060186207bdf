from .registry import Adapter


class PsycopgAdapter(Adapter):
    module = "psycopg"

    def install(self) -> None:
        pass
