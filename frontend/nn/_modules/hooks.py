"""Runs the hooks around a module's `forward`, and in its backward pass."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal

from gradkiln._core.modes import modes
from gradkiln._tensor import Tensor
from gradkiln.autograd import Function


class Hook:
    """A user's function, and how it was registered."""

    def __init__(
        self,
        function: Callable[..., Any],
        when: Literal["before", "after", "backward", "load"],
        prepend: bool,
        with_kwargs: bool = False,
        always_call: bool = False,
        with_module: bool = True,
    ) -> None:
        self.function = function
        self.when = when
        self.prepend = prepend
        self.with_kwargs = with_kwargs
        self.always_call = always_call
        self.with_module = with_module

    def __call__(self, module: object, args: tuple[Any, ...], kwargs: dict[str, Any], *output: Any) -> Any:
        """Call the function with the arguments that it asked for."""
        return self.function(module, args, *([kwargs] if self.with_kwargs else []), *output)


def _in_order(hooks: Iterable[Hook], when: str) -> deque[Hook]:
    queue: deque[Hook] = deque()
    for hook in hooks:
        if hook.when == when:
            queue.insert(0 if hook.prepend else len(queue), hook)
    return queue


class _Tap(Function):
    """The identity, whose backward passes the gradients through `see`. With `zeros`, absent ones are zeros."""

    @staticmethod
    def forward(ctx: Any, see: Callable[..., Any], zeros: bool, *values: Any) -> Any:
        ctx.see = see
        ctx.set_materialize_grads(zeros)
        return values

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        return None, None, *ctx.see(grad_outputs)


def _is_tracked(value: object) -> bool:
    return modes.grad_enabled and isinstance(value, Tensor) and value.requires_grad


def _tapped(values: tuple[Any, ...], see: Callable[..., Any], *, zeros: bool = False) -> tuple[Any, ...]:
    tapped = _Tap.apply(see, zeros, *values)
    return tuple(new if _is_tracked(old) else old for old, new in zip(values, tapped, strict=True))


class _BackwardHooks:
    """The backward hooks of one call, which see the gradients of its output and then of its arguments."""

    def __init__(self, module: object, hooks: Iterable[Hook], args: tuple[Any, ...]) -> None:
        self._module = module
        self._hooks = list(hooks)
        self._grad_output: tuple[Any, ...] = ()
        self._absent = None if any(map(_is_tracked, args)) else (None,) * len(args)

    def see_input(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        """Call the hooks, and return the gradients that they leave for the arguments."""
        grad_output, self._grad_output = self._grad_output, ()
        for hook in self._hooks:
            if (result := hook.function(self._module, grads, grad_output)) is not None:
                if len(result) != len(grads):
                    raise RuntimeError(f"a backward hook returned {len(result)} gradients for {len(grads)} arguments")
                grads = tuple(result)
        return grads

    def see_output(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        """Keep the gradients for the hooks, which run at once if no argument will get one."""
        self._grad_output = grads
        if self._absent is not None:
            self.see_input(self._absent)
        return grads

    def around(self, output: Any) -> Any:
        """Return the call's output, tapped."""
        if not isinstance(output, tuple):
            return _tapped((output,), self.see_output)[0]
        items = _tapped(output, self.see_output)
        return items if type(output) is tuple else type(output)(*items)


def _replaced_arguments(hook: Hook, result: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    if not hook.with_kwargs:
        return result if isinstance(result, tuple) else (result,), kwargs
    if not isinstance(result, tuple) or len(result) != 2:
        raise RuntimeError(f"a pre-hook with_kwargs must return None or (args, kwargs), not a {type(result).__name__}")
    return result


def call_with_hooks(
    module: object, forward: Callable[..., Any], hooks: Collection[Hook], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `forward` between its hooks. They are listed first, so that one may remove itself."""
    before, after, backward = (_in_order(hooks, when) for when in ("before", "after", "backward"))
    output = taps = None
    try:
        for hook in before:
            if (result := hook(module, args, kwargs)) is not None:
                args, kwargs = _replaced_arguments(hook, result, kwargs)
        if backward:
            taps = _BackwardHooks(module, backward, args)
            args = _tapped(args, taps.see_input, zeros=True)
        output = forward(*args, **kwargs)
        while after:
            if (result := after.popleft()(module, args, kwargs, output)) is not None:
                output = result
    except Exception:
        for hook in after:
            if not hook.always_call:
                continue
            try:
                hook(module, args, kwargs, output)
            except Exception as error:
                warnings.warn(f"a hook with always_call failed while the call was failing: {error!r}", stacklevel=3)
        raise
    return taps.around(output) if taps else output
