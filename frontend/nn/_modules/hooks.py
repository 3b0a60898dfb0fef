"""Runs the hooks around a module's `forward`."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any


class Hook:
    """A user's function, and how it was registered."""

    def __init__(
        self, function: Callable[..., Any], is_pre_hook: bool, prepend: bool, with_kwargs: bool, always_call: bool
    ) -> None:
        self.function = function
        self.is_pre_hook = is_pre_hook
        self.prepend = prepend
        self.with_kwargs = with_kwargs
        self.always_call = always_call

    def __call__(self, module: object, args: tuple[Any, ...], kwargs: dict[str, Any], *output: Any) -> Any:
        """Call the function with the arguments that it asked for."""
        return self.function(module, args, *([kwargs] if self.with_kwargs else []), *output)


def _in_order(hooks: Iterable[Hook]) -> tuple[deque[Hook], deque[Hook]]:
    """Return the hooks that run before `forward`, and those that run after it."""
    before: deque[Hook] = deque()
    after: deque[Hook] = deque()
    for hook in hooks:
        queue = before if hook.is_pre_hook else after
        queue.insert(0 if hook.prepend else len(queue), hook)
    return before, after


def _replaced_arguments(hook: Hook, result: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    if not hook.with_kwargs:
        return result if isinstance(result, tuple) else (result,), kwargs
    if not isinstance(result, tuple) or len(result) != 2:
        raise RuntimeError(f"a pre-hook with_kwargs must return None or (args, kwargs), not a {type(result).__name__}")
    return result


def call_with_hooks(
    module: object, forward: Callable[..., Any], hooks: Iterable[Hook], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `forward` between its hooks. They are listed first, so that one may remove itself."""
    before, after = _in_order(hooks)
    output = None
    try:
        for hook in before:
            if (result := hook(module, args, kwargs)) is not None:
                args, kwargs = _replaced_arguments(hook, result, kwargs)
        output = forward(*args, **kwargs)
        while after:
            if (result := after.popleft()(module, args, kwargs, output)) is not None:
                output = result
    except Exception:
        for hook in (hook for hook in after if hook.always_call):
            try:
                hook(module, args, kwargs, output)
            except Exception as error:
                warnings.warn(f"a hook with always_call failed while the call was failing: {error!r}", stacklevel=3)
        raise
    return output
