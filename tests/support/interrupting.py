"""Stopping a change half way."""

from torch.overrides import TorchFunctionMode


class Interrupting(TorchFunctionMode):
    """Raises `error` in place of this thread's operator number `count`."""

    def __init__(self, count, error):
        super().__init__()
        self.left, self.error = count, error

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ not in ("__get__", "_set_grad_enabled"):
            self.left -= 1
            if self.left == -1:
                raise self.error
        return function(*arguments, **keywords or {})
