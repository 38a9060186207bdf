from ..registry import Adapter


class TensorFlowAdapter(Adapter):
    module = "tensorflow"

    def install(self) -> None:
        pass
