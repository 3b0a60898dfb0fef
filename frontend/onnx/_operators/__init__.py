"""The table of ONNX's operators. Each is a short translation into gradkiln's own functions."""

from gradkiln.onnx._operators import (
    attention,
    block_weights,
    branches,
    elementwise,
    fused,
    fused_attention,
    indexing,
    loops,
    normalization,
    on_codes,
    products,
    quantization,
    quantized_layers,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    selections,
    sequences,
    shapes,
    signals,
    windows,
)
from gradkiln.onnx._operators.record import Operator, operator

# The translations follow what the operators mean from the second of these opsets on. Older nodes are converted.
OLDEST_OPSET, TRANSLATED_OPSET, NEWEST_OPSET = 7, 11, 29

_FAMILIES = (
    elementwise,
    shapes,
    indexing,
    reductions,
    products,
    windows,
    normalization,
    resizing,
    sampling,
    attention,
    recurrent,
    quantization,
    quantized_layers,
    on_codes,
    block_weights,
    signals,
    random,
    fused,
    fused_attention,
    selections,
    sequences,
    branches,
    loops,
)
# An operator of another domain has that before its name.
OPERATORS: dict[str, Operator] = {
    name: operator(translate, is_standard="." not in name)
    for family in _FAMILIES
    for name, translate in family.TRANSLATIONS.items()
}
# Each call draws anew, whatever is known of the inputs.
RANDOM = frozenset(random.TRANSLATIONS)

# ONNX defines these as functions of the others, and its definitions are used.
DEFINED_BY_ONNX = (
    "AffineGrid", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU", "GroupedMatMul", "HammingWindow",
    "HannWindow", "LinearAttention", "MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss", "SwiGLU",
)  # fmt: skip
