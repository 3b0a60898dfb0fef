"""Other architectures and awkward sizes, which keep the tuning general."""

from models import generator, mlp, mobile, spelled_out, transformer
from workload import ADAM, ADAMW, SGD, inference, integers, kernel, normal, training

_STAGES = (24, 3, 2), (24, 3, 1), (40, 5, 2), (40, 5, 1), (72, 3, 2), (72, 3, 1)


def _lstm(T):
    class Tagger(T.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = T.nn.LSTM(50, 150, 2), T.nn.Linear(150, 27)

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    return training(T, Tagger(), normal("x", 20, 24, 50), integers("y", 27, 20, 24), ADAM)


def _tokens(vocab, *shape):
    return integers("x", vocab, *shape), integers("y", vocab, *shape)


WORKLOADS = {
    "train_odd_mlp": lambda T: training(T, mlp(T, 301, 517, 259, 7), normal("x", 77, 301), integers("y", 7, 77), ADAM),
    "train_depthwise": lambda T: training(
        T, mobile(T, _STAGES, 10), normal("x", 8, 3, 64, 64), integers("y", 10, 8), SGD
    ),
    "train_spelled_out": lambda T: training(T, spelled_out(T, 203, 75, 120, 5, 3), *_tokens(203, 6, 75), ADAMW),
    "train_long_context": lambda T: training(
        T, transformer(T, 99, 1024, 128, 2, 2, True), *_tokens(99, 1, 1024), ADAMW
    ),
    "train_lstm": _lstm,
    "infer_depthwise": lambda T: inference(T, mobile(T, _STAGES, 100), normal("x", 1, 3, 224, 224)),
    "infer_spelled_out": lambda T: inference(T, spelled_out(T, 999, 197, 360, 6, 3), integers("x", 999, 1, 197)),
    "infer_transposed_conv": lambda T: inference(T, generator(T, 256, 128, 64, 32, 3), normal("x", 8, 256, 4, 4)),
    "infer_few_rows": lambda T: inference(T, mlp(T, 1000, 2001, 1500, 333), normal("x", 5, 1000)),
    "kernel_odd_matmul": lambda T: kernel(T, lambda a, b: a @ b, (997, 515), (515, 1003)),
    "kernel_transposed": lambda T: kernel(T, lambda a, b: a.t() @ b.t(), (700, 900), (650, 700)),
    "kernel_small_batches": lambda T: kernel(T, lambda a, b: a @ b, (600, 23, 37), (600, 37, 29)),
    "kernel_vector_matrix": lambda T: kernel(T, lambda a, b: a @ b, (3001,), (3001, 2003)),
    "kernel_columns": lambda T: kernel(T, lambda a: (a - a.mean(0)) / a.std(0), (4001, 515)),
    "kernel_column_softmax": lambda T: kernel(T, lambda a: a.softmax(0), (1001, 2003)),
    "kernel_short_rows": lambda T: kernel(T, lambda a: a.softmax(1), (100_000, 10)),
    "kernel_transposed_sum": lambda T: kernel(T, lambda a, b: a + b.t(), (1500, 1100), (1100, 1500)),
    "kernel_conv": lambda T: kernel(
        T, lambda x, w: T.nn.functional.conv2d(x, w, padding=2), (4, 35, 45, 45), (51, 35, 5, 5)
    ),
    "kernel_depthwise": lambda T: kernel(
        T, lambda x, w: T.nn.functional.conv2d(x, w, padding=1, groups=96), (8, 96, 56, 56), (96, 1, 3, 3)
    ),
    "kernel_max_pool": lambda T: kernel(T, lambda x: T.nn.functional.max_pool2d(x, 3, 2, 1), (8, 64, 112, 112)),
}
