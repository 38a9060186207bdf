from .registry import Adapter


class TqdmAdapter(Adapter):
    module = "tqdm"

    def install(self) -> None:
        pass
