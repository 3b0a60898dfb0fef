"""Hooks, containers, state and conversion of modules. Each scenario runs on both libraries."""

import copy
from collections import OrderedDict

import pytest
from comparing import assert_same, outcome, plain

import gradkiln as gk
from gradkiln import nn


def hooks_in_order(T):
    module, seen = T.nn.Flatten(), []

    def once(module, args, output):
        handle.remove()
        return output + 1

    module.register_forward_pre_hook(lambda m, args: args[0] * 2)
    module.register_forward_pre_hook(
        lambda m, args, kwargs: ((kwargs["input"] + 3,), {}), prepend=True, with_kwargs=True
    )
    module.register_forward_hook(lambda m, args, kwargs, out: seen.append([args, kwargs, out]), with_kwargs=True)
    handle = module.register_forward_hook(once, prepend=True)
    with module.register_forward_hook(lambda m, args, out: -out):
        first = module(input=T.ones(1, 2))
    return first, module(input=T.ones(1, 2)), seen


def hooks_of_a_failing_call(T):
    module, seen = T.nn.Linear(3, 1), []
    module.register_forward_hook(lambda m, args, out: seen.append("plain"))
    module.register_forward_hook(lambda m, args, out: seen.append(out), always_call=True)
    return outcome(module, T.ones(2)), seen


def backward_hooks(T, jit=lambda function: function):
    class Pair(T.nn.Module):
        def forward(self, x, factor, y):
            return x * y * factor, x + 1

    first, pair, seen = T.nn.Tanh(), Pair(), {}
    scale = T.nn.PReLU()
    scale.register_full_backward_hook(lambda m, given, got: seen.update(scale=(given, got)))
    first.register_full_backward_hook(lambda m, given, got: (given[0] * 2,))
    first.register_full_backward_hook(lambda m, given, got: (given[0] + got[0],), prepend=True)
    pair.register_full_backward_hook(lambda m, given, got: seen.update(pair=(given, got)))

    @jit
    def step(x):
        pair(first(scale(x)), 3, x)[0].sum().backward()

    results = []
    for value in (-1.0, -2.0, -3.0):
        step(T.full((2,), value))
        results.append(plain([seen, scale.weight.grad]))
    return results


def attention_keeps_the_order_of_heads(T):
    query = T.ones(2, 5, 3, 4).transpose(1, 2)
    return [T.nn.functional.scaled_dot_product_attention(q, q, q).stride() for q in (query, query[0])]


def paths(T):
    model = T.nn.Sequential(T.nn.ModuleDict({"norm": T.nn.BatchNorm1d(2)}))
    found = [model.get_submodule("") is model, model.get_submodule("0.norm") is model[0].norm]
    found += [model.get_parameter("0.norm.weight"), model.get_buffer("0.norm.running_var")]
    for getter in (model.get_submodule, model.get_parameter, model.get_buffer):
        for path in ("0.norm.eps", "0.other", "1.weight"):
            with pytest.raises(AttributeError):
                getter(path)
    return found, "0" in dir(model), {"weight", "running_mean", "eps", "forward"} <= set(dir(model[0].norm))


def conversions(T):
    return [
        dict(convert(T.nn.BatchNorm1d(1)).state_dict())
        for convert in (T.nn.Module.half, T.nn.Module.cpu, lambda module: module.type(T.float64))
    ]


def assigned_state(T):
    module, weight = T.nn.Linear(2, 1), T.ones(1, 2).double()
    module.bias.requires_grad_(False)
    module.load_state_dict({"weight": weight, "bias": T.zeros(1)}, assign=True)
    weight += 1
    destination = {"other": 1}
    assert module.state_dict(destination=destination, prefix="m.") is destination
    return destination, [(type(p).__name__, p.requires_grad) for p in module.parameters()]


def state_without_a_batch_counter(T):
    module = T.nn.BatchNorm1d(1)
    state = {key: value + 1 for key, value in module.state_dict().items() if key != "num_batches_tracked"}
    return repr(module.load_state_dict(state)), dict(module.state_dict())


def resets(T):
    model = T.nn.Sequential(T.nn.BatchNorm1d(2), T.nn.LayerNorm(2), T.nn.PReLU(init=0.5))
    model.load_state_dict({key: value + 1 for key, value in model.state_dict().items()})
    for module in model:
        module.reset_parameters()
    return dict(model.state_dict())


def lists_of_modules(T):
    def numbered(*numbers):
        return [T.nn.Flatten(number) for number in numbers]

    seen = []
    for container in (T.nn.Sequential(*numbered(0, 1, 2)), T.nn.ModuleList(numbered(0, 1, 2))):
        container.insert(1, *numbered(3))
        container += container[:2]
        del container[-1]
        seen.append(container.pop(2).start_dim)
        del container[:1]
        seen.append([(name, m.start_dim) for name, m in (container + container[1:])._modules.items()])
    repeated = 2 * T.nn.Sequential(*numbered(4, 5))
    repeated *= 2
    return seen, [module.start_dim for module in repeated], outcome(repeated.pop, 8)


def named_modules(T):
    modules = T.nn.ModuleDict({"b": T.nn.Tanh(), "a": T.nn.Tanh()})
    seen = ["a" in modules, "c" in modules, type(modules.pop("b")).__name__, list(modules)]
    modules.clear()
    return seen, len(modules)


def containers_of_parameters(T):
    listed = T.nn.ParameterList([T.ones(1), T.nn.Parameter(T.zeros(2), False)]).append(T.ones(3))
    listed[-1] = T.ones(4)
    named = T.nn.ParameterDict({"b": T.ones(1), "a": T.zeros(1)})
    named.update(OrderedDict(d=T.ones(2), c=T.ones(3)))
    named.setdefault("e", T.ones(4))
    named.setdefault("a", T.ones(5))
    merged = named.copy() | T.nn.ParameterDict([("z", T.ones(1))])
    seen = [named.popitem(), named.pop("b"), named.get("b"), list(reversed(named)), list(named.fromkeys("xy"))]
    states = [list(module.state_dict().items()) for module in (listed, listed[1:], named, merged)]
    return seen, states, [p.requires_grad for p in listed]


def pretrained_table(T):
    module = T.nn.Embedding.from_pretrained(T.eye(3), padding_idx=1)
    return module(T.tensor([1, 2])), module.weight.requires_grad


def saturated_probabilities(T):
    p = T.tensor([0.0, 0.0, 1.0, 1.0, 1e-20, 1e-10], requires_grad=True)
    losses = T.nn.functional.binary_cross_entropy(p, T.tensor([0.0, 1.0, 0.0, 1.0, 1.0, 1.0]), reduction="none")
    losses.sum().backward()
    return losses, list(p.grad)


def guessed_dimensions(T):
    with pytest.warns(UserWarning, match="dim"):
        guessed = [T.nn.Softmax()(T.ones(shape)) for shape in ((2, 3), (2, 3, 4))]
    return guessed, T.nn.functional.one_hot(T.tensor([0, 2])), T.nn.Transformer.generate_square_subsequent_mask(3)


def utilities(T):
    module, vector = T.nn.Linear(2, 2), T.arange(6.0)
    T.nn.utils.vector_to_parameters(vector, module.parameters())
    vector -= 3
    T.nn.utils.parameters_to_vector(module.parameters()).square().sum().backward()
    T.nn.utils.clip_grad_value_(module.parameters(), 3)
    pad, sequences = T.nn.utils.rnn.pad_sequence, [T.ones(1, 2), T.zeros(3, 2)]
    return module.weight, module.weight.grad, module.bias.grad, pad(sequences), pad(sequences, True, -1, "left")


@pytest.mark.parametrize(
    "scenario",
    [
        hooks_in_order,
        hooks_of_a_failing_call,
        backward_hooks,
        attention_keeps_the_order_of_heads,
        paths,
        conversions,
        assigned_state,
        state_without_a_batch_counter,
        resets,
        lists_of_modules,
        named_modules,
        containers_of_parameters,
        pretrained_table,
        saturated_probabilities,
        guessed_dimensions,
        utilities,
    ],
)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_scenarios_match_pytorch(scenario):
    assert_same(scenario(gk), scenario(pytest.importorskip("torch")))


def test_compiled_calls_follow_hooks(jit):
    module, kept, gain = nn.Identity(), {}, [2]
    call, x = jit(module), gk.ones(1)
    results = [call(x).item()]
    with module.register_forward_hook(lambda m, args, out: out * gain[0]):
        results.append(call(x).item())
        gain[0] = 3
        results.append(call(x).item())
    with module.register_forward_hook(lambda m, args, out: kept.update(out=out + 1)):
        for value in (4.0, 5.0, 6.0):
            results += [call(x * value).item(), kept["out"].item()]
    assert [*results, call(x).item()] == [1, 2, 3, 4, 5, 5, 6, 6, 7, 1]


def test_compiled_backward_hooks_equal_eager_ones():
    assert_same(backward_hooks(gk, gk.compile), backward_hooks(gk))


def test_a_plain_tensor_in_a_parameters_place_is_followed():
    module, x = nn.Linear(1, 1), gk.zeros(1)
    compiled = gk.compile(module)
    del module.bias
    for bias in (None, gk.ones(1), gk.full((1,), 2.0)):
        module.bias = bias
        assert_same(compiled(x), module(x))


def test_a_module_that_changes_its_saved_state_is_refused_by_name():
    class Custom(nn.Module):
        def get_extra_state(self):
            return 1

    model = nn.Sequential(Custom())
    for call in (model.state_dict, lambda: model.load_state_dict({})):
        with pytest.raises(NotImplementedError, match=r"Custom\.get_extra_state"):
            call()


def test_a_copy_keeps_its_own_hooks():
    module = nn.Identity()
    with module.register_forward_hook(lambda m, args, out: out + 1):
        twin = copy.deepcopy(module)
    assert (module(1), twin(1)) == (1, 2)


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (nn.ELU, lambda m: setattr(m, "alpha", 3.0)),
        (nn.ReLU6, lambda m: setattr(m, "min_val", -1.0)),
        (lambda: nn.GRU(4, 2), lambda m: setattr(m, "batch_first", True)),
        (lambda: nn.GRU(4, 2), lambda m: m.load_state_dict(nn.GRU(4, 2).state_dict(), assign=True)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 4).eval(), lambda m: setattr(m, "activation", gk.tanh)),
    ],
)
def test_compiled_calls_follow_settings(build, change):
    module, x = build().requires_grad_(False), gk.randn(2, 2, 4)
    compiled = gk.compile(module)
    before = plain(compiled(x)[0])
    change(module)
    assert_same(compiled(x), module(x))
    assert (plain(module(x)[0]) != before).any()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("size_average", lambda x: nn.MSELoss(False)),
        ("reduce", lambda x: nn.functional.nll_loss(x, x, reduce=False)),
        ("max_norm", lambda x: nn.Embedding(2, 2, None, 1.0)),
        ("sparse", lambda x: nn.functional.embedding(x, x, sparse=True)),
        ("min_value", lambda x: nn.Hardtanh(min_value=0)),
        ("out", lambda x: nn.functional.normalize(x, out=x)),
    ],
)
def test_an_option_that_is_lacking_is_named(name, call):
    with pytest.raises(NotImplementedError, match=f"^{name}="):
        call(gk.ones(2, 2))


@pytest.mark.parametrize(("module", "shape"), [(nn.Dropout1d, (4000, 3)), (nn.Dropout2d, (40, 100, 3, 1))])
def test_channel_dropout_drops_whole_channels(module, shape):
    channels = module(0.75)(gk.ones(shape)).reshape(4000, 3)
    assert set(map(tuple, channels.tolist())) == {(0, 0, 0), (4, 4, 4)}
    assert channels.mean().item() == pytest.approx(1, abs=0.1)


def test_recurrent_dropout_acts_only_between_layers():
    module = nn.GRU(2, 3, 2, dropout=1.0)
    (a, a_state), (b, b_state) = module(gk.randn(4, 2)), module(gk.randn(4, 2))
    assert a.equal(b) and a.all() and not a_state[0].equal(b_state[0])


def test_a_float16_loss_is_rounded_once():
    assert nn.MSELoss()(gk.tensor([300.0, 0.0]).half(), gk.zeros(2).half()).item() == gk.tensor(45000.0).half().item()


def test_saturated_probabilities_compile():
    assert_same(gk.compile(lambda: saturated_probabilities(gk))(), saturated_probabilities(gk))


def test_repr_shows_settings_and_parameters():
    assert repr(nn.ELU(2.0)) == "ELU(alpha=2.0, inplace=False)"
    assert repr(nn.ParameterList([gk.ones(2), gk.ones(1)])) == "ParameterList(\n  (0): float32[2]\n  (1): float32[1]\n)"
