"""The torch operations that a decoding step dispatches. A GPU waits for each, however small.

Views and empty tensors compute nothing, and are not counted. Each call of a CPU kernel counts as one.
"""

from typing import Any
from unittest import mock

from benchmarks.measure import Result, Setup, alone
from tunewright import Context, Settings
from tunewright.adapters.adapter import new_adapter
from tunewright.compute.policy import Request

REPLIES, TOKENS = 8, 8


def _aliases(first: Any, second: Any) -> bool:
    return bool(first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr())


def count(setup: Setup, options: Result) -> Result:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from tunewright_backends.torch.fast.compiled import Kernels

    class Counting(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(
            self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None
        ) -> Any:
            result = operation(*arguments, **keywords or {})
            # `to` and `reshape` are declared as views, but may copy.
            is_copy = operation.is_view and torch.is_tensor(result) and not _aliases(result, arguments[0])
            self.operations += is_copy or not (operation.is_view or "empty" in operation.name())
            return result

    with Context(Settings(backend="torch", options=setup.backend_options(**options))) as context:
        policy = context.backend().load(setup.model)
        policy.add_adapter("tuned", new_adapter(policy.linear_shapes(), 16, 32, seed=0))
        for seed in range(REPLIES):
            prompt = range(100 + seed, 140 + seed)
            policy.submit(Request(prompt, TOKENS + 2, temperature=2, top_p=0.9, seed=seed, adapter="tuned"))
        policy.step()  # the prefill
        spy = mock.patch.object(Kernels, "__call__", autospec=True, side_effect=Kernels.__call__)
        with spy as kernels, Counting() as counted:
            for _ in range(TOKENS):
                policy.step()
    return {"operations": (counted.operations + kernels.call_count) / TOKENS}


def compare(setup: Setup) -> dict[str, Result]:
    paths = {"default": {}, "without the CPU kernels": {"kernels": False}, "plain": {"fast": False}}
    return {name: alone(count, setup, options) for name, options in paths.items()}
