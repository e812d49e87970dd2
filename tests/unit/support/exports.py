"""Small models, and their files for other runtimes."""

import os
import warnings
from copy import deepcopy

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import openvino
import torch
from onnxruntime import quantization
from torch import nn

import halfproof as hp

RUNTIMES = [hp.onnx_candidate, hp.openvino_candidate]
# The multiply-adds of `Layers`, for one example.
CONV, FIRST, SECOND = 4 * 8 * 8 * 3 * 9, 256 * 128, 128 * 64


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.first, self.second = nn.Linear(256, 128), nn.Linear(128, 64)

    def forward(self, image):
        rows = self.conv(image).relu().flatten(1)[:, None]  # three dimensions export as MatMul
        return self.second(self.first(rows).relu())[:, 0]


class Function(nn.Module):
    """A layer, and what to do with it."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(8, 8), function

    def forward(self, *args):
        return self.function(self.layer, *args)


def layers(max_error=0.05, sizes=(8, 8, 3)):
    batches = [(torch.rand(size, 3, 8, 8), None) for size in sizes]
    return hp.Case("layers", Layers().eval(), batches, hp.Outputs(max_error))


def case_of(model, inputs, task=None, targets=None):
    return hp.Case("model", model.eval(), [(inputs, targets)], task or hp.Outputs(1e-4))


def exported(model, file, args=(), **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), args, file, **{"dynamo": False, "verbose": False} | options)
    return file


def export_of(case, file, model=None, **options):
    """With an open batch size."""
    options = {"input_names": ["image"], "dynamic_axes": {"image": [0]}} | options
    return exported(model or case.model, file, (case.data[0][0],), **options)


def damaged(model):
    model = deepcopy(model)
    model.second.weight.data[:8] *= -1
    return model


def as_ir(file, **options):
    openvino.save_model(openvino.Core().read_model(file), file.with_suffix(".xml"), **options)
    return file.with_suffix(".xml")


def dynamic_int8(file, **options):
    """Seven bits of weights cannot saturate on a CPU that lacks VNNI."""
    target = file.with_name("dynamic.onnx")
    quantization.quantize_dynamic(file, target, reduce_range=True, **options)
    return target


def static_int8(case, file, form, **options):
    class Images(quantization.CalibrationDataReader):
        batches = iter([{"image": images.numpy()} for images, _ in case.data])

        def get_next(self):
            return next(self.batches, None)

    target, unsigned = file.with_name("static.onnx"), quantization.QuantType.QUInt8
    form = quantization.QuantFormat[form]
    quantization.quantize_static(
        file, target, Images(), form, activation_type=unsigned, reduce_range=True, **options
    )
    return target


def int4_weights(file, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(str(file), block_size=32, **options)
    quantiser.process()
    quantiser.model.save_model_to_file(str(file.with_name("int4.onnx")))
    return file.with_name("int4.onnx")
