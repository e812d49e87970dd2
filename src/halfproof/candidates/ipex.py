"""Intel Extension for PyTorch, whose last release is 2.8."""

from importlib.metadata import PackageNotFoundError, version

from halfproof.candidates.backend import Backend, autocast_code
from halfproof.errors import UsageError
from halfproof.record.rows import PACKED


class Ipex(Backend):
    devices = ("cpu",)
    own_mode = PACKED
    emulates = False
    # Importing it replaces operators and autocast rules for good.
    needs_own_process = True
    runs_alone = True

    def why_unavailable(self) -> str | None:
        if reason := super().why_unavailable():
            return reason
        # Only metadata is read. Beside the wrong torch, importing IPEX can end the process.
        try:
            ipex = version("intel_extension_for_pytorch")
            torch = version("torch")
        except PackageNotFoundError:
            return "IPEX is not installed. It is the extra halfproof[ipex], and needs torch 2.8."
        if ipex.split(".")[:2] != torch.split(".")[:2]:
            return f"IPEX {ipex} works only with the same release of torch, not {torch}."
        return None

    def needed_libraries(self) -> tuple[str, ...]:
        return ("intel_extension_for_pytorch",)

    def steps(self, device: str) -> list[str]:
        if self.plan:
            raise UsageError("The ipex backend takes no plan: it converts every layer's weights.")
        return [
            "import intel_extension_for_pytorch as ipex",
            f"model = ipex.optimize(model, dtype={self.precision.dtype}, inplace=True)",
        ]

    def context(self, device: str) -> str | None:
        return autocast_code(self.precision.dtype, device)
