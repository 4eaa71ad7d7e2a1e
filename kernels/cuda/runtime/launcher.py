"""The base of the classes that turn operators into kernel launches."""

from flashstream.kernels.cuda.runtime.context import CudaContext


class CudaLauncher:
    def __init__(self, context: CudaContext) -> None:
        self._context, self._launch = context, context.launch
