"""The audit of one call."""

import torch
from torch import nn

from halfproof.batch import Batch
from halfproof.measure.audit import Auditor
from halfproof.measure.provenance import Provenance
from halfproof.measure.runner import Runner


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def audited(function, *args):
    auditor = Auditor(Runner(Calls(function), torch.device("cpu")), Provenance({}))
    with torch.no_grad():
        return auditor.watch(Batch(args, None))[0]
