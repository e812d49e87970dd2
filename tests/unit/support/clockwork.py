"""A model whose running time is whatever a test says, on a clock that only it moves."""

import torch
from torch import nn

import halfproof as hp
from halfproof.engine.linear import PackedLinear


class Clock:
    def __init__(self):
        self.now, self.calls = 0.0, []

    def __call__(self):
        return self.now

    def install(self, monkeypatch, native=True):
        monkeypatch.setattr("halfproof.hardware.device.clock", self)
        monkeypatch.setattr("halfproof.timing.benchmark.clock", self)
        monkeypatch.setattr(
            "halfproof.hardware.machine.is_native", lambda p, _: native or p == "fp32"
        )
        return self

    def case(self, fp32, low, tuning=1.0):
        """`fp32` and `low` are seconds a call, or functions that give them."""
        clock = self

        class Timed(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = nn.Linear(4, 4)

            def forward(self, x):
                y = self.linear(x)
                clock.size = len(x)  # of the latest batch, for a cost that depends on it
                cost = fp32 if y.dtype == torch.float32 else low
                seconds = cost() if callable(cost) else cost
                clock.now += seconds / (tuning if PackedLinear.on(self.linear) else 1)
                clock.calls.append((y.dtype, len(x), torch.get_num_threads()))
                return y

        return hp.Case("timed", Timed, [(torch.ones(50, 4), None)], hp.Outputs())
