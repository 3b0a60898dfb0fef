"""Why a model cannot be used."""


class ModelError(RuntimeError):
    """The file is no valid ONNX model, or its external data cannot be read."""


class UnsupportedError(ModelError, NotImplementedError):
    """The model needs operators, attributes or element types that gradkiln lacks. The message lists them all."""
