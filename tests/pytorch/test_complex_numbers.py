"""Complex numbers within a model, by both routes against PyTorch: rotary embeddings and Fourier transforms."""

import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")


class Spectral(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("turns", torch.polar(torch.ones(20, 3), torch.randn(20, 3)))

    def forward(self, x):
        pairs = torch.view_as_complex(x.unflatten(-1, (3, 2)))
        rotated = pairs * self.turns[: x.shape[0]] * torch.polar(x[:, :1].abs(), x[:, 3:]).conj() * 2j
        # A silent frame has a spectrum of zeros, where the gradient of a length is not defined.
        sound = torch.cat([x.new_zeros(8), x[:4].flatten()])
        return (
            torch.view_as_real(rotated).flatten(1),
            torch.fft.fftn(x).real,
            torch.fft.irfft(torch.fft.rfft(x[:2], norm="ortho")[:, :3], n=5),
            torch.stft(sound, 8, 4, window=torch.hann_window(8), return_complex=True).abs(),
        )


def outcome(T, model, x):
    results = model(x.requires_grad_())
    total = sum((y * T.arange(y.numel()).reshape(y.shape).cos()).sum() for y in results)
    return [torch.from_dlpack(y.detach()) for y in (*results, *T.autograd.grad(total, x))]


def strictly(function):
    return torch.compile(function, backend="gradkiln", fullgraph=True, options={"strict": True})


def test_the_back_end_leaves_nothing_to_pytorch():
    model, x = Spectral(), torch.randn(5, 6)
    torch.testing.assert_close(outcome(torch, strictly(model), x), outcome(torch, model, x), rtol=1e-4, atol=1e-4)


def test_an_imported_model_serves_every_length():
    model = Spectral()
    imported = gk.from_torch(model, (torch.randn(7, 6),), dynamic_shapes=({0: torch.export.Dim("n", min=5, max=19)},))
    for x in (torch.randn(7, 6), torch.randn(10, 6)):
        ours = outcome(gk, imported, gk.from_dlpack(x.clone()))
        torch.testing.assert_close(ours, outcome(torch, model, x), rtol=1e-4, atol=1e-4)


def test_complex_tensors_enter_and_leave_the_back_end():
    def function(a, b):
        return (a * b).t(), a + 1j

    a, b = torch.randn(2, 4, 3, dtype=torch.complex64)
    ours, theirs = (each(a[:, 1:], b[:, :2].conj()) for each in (strictly(function), function))
    torch.testing.assert_close(ours, theirs, check_stride=True)


def write_after_a_complex_view(x):
    pairs = torch.view_as_complex(x)
    x.add_(1)
    return pairs.abs()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (write_after_a_complex_view, "shares memory with a complex"),
        (lambda x: (x.view(torch.int32).add_(1), x * 2), "shares memory with a complex or reinterpreted"),
        (lambda x: torch.view_as_complex(x) * 2, "gives a complex result"),
        (lambda x: torch.view_as_complex(x).log().real, "has no complex log"),
        (lambda x: torch.fft.rfft(x, n=2048).real, "more than 1024"),
    ],
)
def test_what_pairs_cannot_do_is_refused(function, reason):
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    with pytest.raises(NotImplementedError, match=reason):
        gk.from_torch(torch.export.export(model, (torch.ones(3, 2),)))
