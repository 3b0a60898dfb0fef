"""Compares `torch.compile(backend="gradkiln")` with PyTorch's eager mode."""

import copy

import torch
from torch.testing import assert_close

LAYOUTS = {
    "transposed": lambda: torch.randn(2, 3, 5, 4).mT,
    "gaps and an offset": lambda: torch.randn(3, 3, 4, 12)[1:, :, :, 1:11:2],
    "expanded": lambda: torch.randn(1, 3, 1, 5).expand(2, 3, 4, 5),
    "channels last": lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "windows": lambda: torch.randn(2, 3, 8).unfold(2, 5, 1),
    "negated": lambda: torch.randn(2, 3, 4, 5)._neg_view(),
    "unaligned": lambda: torch.frombuffer(bytearray(481), dtype=torch.float32, offset=1).view(2, 3, 4, 5).normal_(),
    "empty": lambda: torch.randn(2, 0, 4, 5).mT,
}


def compiled(function, dynamic=None, **options):
    return torch.compile(
        function, backend="gradkiln", dynamic=dynamic, fullgraph=True, options={"strict": True} | options
    )


def tensors_in(results):
    return [x for x in (results if isinstance(results, tuple | list) else [results]) if isinstance(x, torch.Tensor)]


def check(ours, function, make, **tolerances):
    """Compare the results, their strides and sharing, the inputs afterwards, and the gradients."""
    seen = []
    for each in (ours, function):
        torch.manual_seed(1)
        inputs = make()
        results = each(*inputs)
        outputs, given = tensors_in(results), tensors_in(inputs)
        leaves = [x for x in given if x.requires_grad and x.is_leaf]
        losses = [(x * torch.linspace(1, 2, x.numel()).view(x.shape)).sum() for x in outputs if x.requires_grad]
        grads = torch.autograd.grad(sum(losses), leaves, allow_unused=True) if losses else ()
        storages = [x.untyped_storage().data_ptr() for x in (*given, *outputs) if x.numel()]
        strides = [
            [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in outputs if x.numel()
        ]
        seen.append(((results, given, grads), (list(map(storages.index, storages)), strides)))
    assert_close(seen[0][0], seen[1][0], **tolerances)
    assert seen[0][1] == seen[1][1]


def check_training(model, ours, *batches, **tolerances):
    twin = copy.deepcopy(model)
    for batch in batches:
        results = []
        for module, call in ((model, ours), (twin, twin)):
            module.zero_grad()
            result = call(batch)
            result.float().sin().sum().backward()
            results.append((result, module.state_dict(), [p.grad for p in module.parameters()]))
        assert_close(*results, **tolerances)
