"""Wraps a `torch.nn.Module`, such as one of deepinv's denoisers, as a function of one image."""

import copy
import inspect
from typing import Any

import numpy as np
import torch

from hyperdn_lib.utils.devices import use_full_precision


class SingleImageModule:
    """Calls a copy of the module, in evaluation mode, on a batch of one image."""

    def __init__(self, module: Any) -> None:
        self.module, self.__name__ = copy.deepcopy(module).eval(), type(module).__name__

    def get_reference_tensor(self) -> torch.Tensor:
        """Return a tensor with the dtype and the device that the module's input must have."""
        return next(self.module.parameters(), torch.zeros((), dtype=torch.float32))

    def __call__(self, y: Any, **params: Any) -> Any:
        batch = torch.atleast_3d(torch.as_tensor(y)).permute(2, 0, 1)[None].to(self.get_reference_tensor()).contiguous()
        module = copy.copy(self.module)  # some modules store their last solution, and would warm-start from it
        # deepinv's denoisers take their one parameter by position, under various names, and ignore unknown keywords.
        is_positional = len(params) == 1 and not set(params) <= set(inspect.signature(module.forward).parameters)
        with use_full_precision(torch.is_grad_enabled() and not isinstance(y, np.ndarray)):
            u = module(batch, *params.values()) if is_positional else module(batch, **params)
        return (u[0, 0] if y.ndim == 2 else u[0].permute(1, 2, 0)).float().cpu()
