"""NVIDIA's GPUs."""

from collections.abc import Callable
from typing import Any

import torch

from halfproof.hardware.device import Device

_LEAST_CAPABILITY = {"fp16": (7, 0), "bf16": (8, 0), "tf32": (8, 0)}


class Cuda(Device):
    def computes(self, precision: str) -> bool:
        needed = _LEAST_CAPABILITY.get(precision)
        return needed is None or torch.cuda.get_device_capability(self.torch) >= needed

    def describe(self) -> dict[str, Any]:
        return {"gpus": list(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))}

    def start_timer(self) -> Callable[[], float]:
        self.synchronize()
        stream = torch.cuda.current_stream(self.torch)
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        first.record(stream)

        def stop() -> float:
            last.record(stream)
            last.synchronize()
            return first.elapsed_time(last) / 1e3

        return stop
