"""The base of every mode that watches torch's operators."""

from torch.utils._python_dispatch import TorchDispatchMode


class OperatorWatch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps the hook in a way that imports Dynamo, which takes seconds
