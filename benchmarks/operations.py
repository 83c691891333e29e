"""The torch operations that a decoding step dispatches. A GPU waits for each, however small.

Views compute nothing and are not counted. Nor are the calls of the CPU kernels, which bypass torch.
"""

from typing import Any

from benchmarks.measure import Result, Setup, alone
from tunewright import Context, Request, Settings, new_adapter

REPLIES, TOKENS = 8, 8


def count(setup: Setup, options: Result) -> Result:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(
            self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None
        ) -> Any:
            self.operations += not operation.is_view
            return operation(*arguments, **keywords or {})

    with Context(Settings(backend="torch", options=setup.backend_options(**options))) as context:
        policy = context.backend().load(setup.model)
        policy.add_adapter("tuned", new_adapter(policy.linear_shapes(), 16, 32, seed=0))
        for seed in range(REPLIES):
            prompt = range(100 + seed, 140 + seed)
            policy.submit(Request(prompt, TOKENS + 2, temperature=2, top_p=0.9, seed=seed, adapter="tuned"))
        policy.step()  # the prefill
        with Counting() as counted:
            for _ in range(TOKENS):
                policy.step()
    return {"operations": counted.operations / TOKENS}


def compare(setup: Setup) -> dict[str, Result]:
    paths = {"default": {}, "without the CPU kernels": {"kernels": False}, "plain": {"fast": False}}
    return {name: alone(count, setup, options) for name, options in paths.items()}
