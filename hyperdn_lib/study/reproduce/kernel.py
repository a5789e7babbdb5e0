"""The Jupyter kernel on which `hyperdn reproduce` runs every notebook."""

from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager


class OwnInterpreterManager(AsyncKernelManager):
    """Starts ipykernel in this interpreter, whichever kernel a notebook names and whichever kernels are installed."""

    def __init__(self, **options: Any) -> None:
        super().__init__(
            **options | {"kernel_name": "python3"},
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # leaves only ipykernel's built-in specification
            transport_encryption="auto",  # avoids a warning from each kernel
        )
