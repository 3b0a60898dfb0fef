"""What whole models compile to: kernel counts, copies and planned bytes."""

import pytest
from ir_text import copies, kernels, ops
from plan_checker import lifetimes
from plans import arena_bytes, plan

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn
from gradkiln._capture.recording import trace
from gradkiln.codegen.loops.lowering import lower


def step_of(model, owner=None):
    optimizer = gk.optim.Adam((owner or model).parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def transformer(depth):
    layers = (nn.TransformerEncoderLayer(64, 4, 256, 0.0, "gelu", batch_first=True) for _ in range(depth))
    return nn.Sequential(*layers), gk.ones(4, 48, 64)


def cnn(depth):
    layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(depth)]
    return nn.Sequential(*(nn.Sequential(*layer) for layer in layers), nn.MaxPool2d(2)), gk.ones(4, 16, 16, 16)


def recurrent(steps):
    class Last(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0][-1]

    return Last(32, 64), gk.ones(steps, 8, 32)


def unrolled(steps):
    class Last(nn.LSTM):
        def forward(self, x):
            h = c = x.new_zeros(8, 64)
            for gates in F.linear(x, self.weight_ih_l0, self.bias_ih_l0):
                i, f, g, o = (gates + F.linear(h, self.weight_hh_l0, self.bias_hh_l0)).chunk(4, 1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
            return h

    return Last(32, 64), gk.ones(steps, 8, 32)


def training(make, size):
    model, x = make(size)
    return plan(step_of(model), x)


@pytest.mark.parametrize("make", [transformer, cnn, unrolled])
def test_the_arena_is_within_15_percent_of_the_bytes_alive(make):
    graph, spans = training(make, 6), {}
    for value, (born, dead) in lifetimes(graph).items():
        if value.buffer.offset is not None:
            spans.setdefault(value.buffer, set()).update(range(born, dead + 1))
    alive = max(sum(b.nbytes for b, span in spans.items() if time in span) for time in range(len(graph.kernels())))
    assert alive <= arena_bytes(graph) <= 1.15 * alive


@pytest.mark.parametrize("make", [transformer, cnn, unrolled])
def test_more_layers_or_steps_need_hardly_any_more_code(make):
    few, many = (len({launch.kernel for launch in lower(training(make, size))}) for size in (4, 8))
    assert many <= few + 4


@pytest.mark.parametrize("hiding", ["nothing", "the future", "padding"])
def test_the_memory_of_attention_is_linear_in_length(hiding):
    def planned(length):
        mask = gk.ones(length, dtype=gk.bool).expand(1, 2, length, length) if hiding == "padding" else None

        def step(x):
            F.scaled_dot_product_attention(x * 2, x + 1, -x, mask, is_causal=hiding == "the future").sum().backward()

        return plan(step, gk.ones(1, 2, length, 32, requires_grad=True))

    short, long = arena_bytes(planned(1024)), arena_bytes(planned(8192))
    assert long <= 8 * short <= 8 * 12 * 2 * 1024 * 32 * 4


def test_an_unrolled_loop_has_one_product_for_each_weight_gradient():
    few, many = (ops(training(unrolled, steps)).count("contract") for steps in (4, 12))
    assert many - few == 2 * 8


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_recurrent_layer_has_one_product_in_each_loop(is_mixed):
    model, x = recurrent(6)
    graph = plan(step_of(gk.autocast("cpu", enabled=is_mixed)(model), model), x)
    assert [ops(node.attrs["body"]).count("contract") for node in graph.nodes if node.subgraphs] == [1, 1]


def test_a_loop_reads_quantised_weights_as_they_are():
    model, x = recurrent(6)
    (loop,) = (node for node in plan(gk.quantize(model, "int8"), x).nodes if node.subgraphs)
    assert "decoding_contract" in ops(loop.attrs["body"])


def test_a_weight_is_updated_by_the_kernel_that_finds_its_gradient():
    graph = plan(step_of(nn.Linear(256, 128, bias=False)), gk.ones(64, 256))
    assert len([kernel for kernel in kernels(graph) if "contract" in kernel and "sqrt" in kernel]) == 1
    assert copies(graph) == []


def test_transposed_operands_are_not_copied():
    graph = plan(lambda a, b: (a.t() @ b.t()).relu(), gk.ones(70, 90), gk.ones(50, 70))
    assert len(kernels(graph)) == 1 and arena_bytes(graph) == 0


def test_a_frozen_convolution_normalisation_and_activation_are_one_kernel():
    model, x = cnn(3)
    with gk.no_grad():
        graph = plan(gk.compile(model.eval(), freeze=True), x)
    fused = [kernel for kernel in kernels(graph) if "contract" in kernel and "where" in kernel]
    assert len(fused) == 3 and "sqrt" not in ops(graph) and len(copies(graph)) <= 1


@pytest.mark.parametrize(("is_first", "fastest"), [(True, 40), (False, 32)])
def test_a_depthwise_convolution_keeps_the_layout_of_its_image(is_first, fastest):
    depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)
    model = depthwise if is_first else nn.Sequential(nn.Conv2d(32, 32, 1), depthwise)
    with gk.no_grad():
        graph = plan(model, gk.ones(4, 32, 40, 40))
    assert [node.types[0].shape[-1] for node in graph.nodes if node.op.name == "sum"] == [fastest]


def test_few_rows_read_frozen_weights_of_any_width_in_panels():
    with gk.no_grad():
        graph = plan(gk.compile(nn.Linear(100, 201), freeze=True), gk.ones(5, 100))
    assert (5, 3, 64) in [node.types[0].shape for node in graph.nodes if node.op.name == "contract"]
    assert copies(graph) == []


def test_a_graph_past_the_limit_is_refused_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(trace, "MAX_OPS", 500)
    x = gk.zeros(2)

    def forever():
        while True:
            x.add_(1)

    with pytest.raises(gk.CompileError, match="over 500 ops"):
        gk.compile(forever)()
    assert x.tolist() == [0, 0]
