from .registry import Adapter


class DaskAdapter(Adapter):
    module = "distributed"

    def install(self) -> None:
        pass
