"""PyTorch in bf16 over fp32 master weights, and how a bf16 run is measured against it."""

import math
import statistics

import torch
from torch.func import functional_call
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class SumsInFp32(TorchFunctionMode):
    """Makes three operations sum in fp32 and round each result once, as PyTorch's CUDA kernels do. On the CPU, its
    embedding adds up gradients in bf16, which would make the tests lenient, and its convolution can be very slow."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (functional.conv2d, functional.embedding, functional.layer_norm):
            return function(*args, **kwargs or {})
        args, kwargs = [widen(each) for each in args], {key: widen(each) for key, each in (kwargs or {}).items()}
        return function(*args, **kwargs).bfloat16()


def widen(value):
    return value.float() if torch.is_tensor(value) and value.dtype == torch.bfloat16 else value


def in_bf16(model):
    """Returns a forward pass like that of FSDP2 with a `param_dtype` of bf16 and a `reduce_dtype` of fp32. It computes
    with bf16 copies of the parameters and inputs, and their gradients are added to those of the fp32 parameters."""
    # Batch norm takes fp32 running statistics only beside fp32 parameters, so those are widened again once rounded.
    norms = {name for name, module in model.named_modules() if isinstance(module, torch.nn.BatchNorm2d)}

    def forward(inputs):
        copies = {name: parameter.bfloat16() for name, parameter in model.named_parameters()}
        copies |= {name: copy.float() for name, copy in copies.items() if name.rpartition(".")[0] in norms}
        with SumsInFp32():
            return functional_call(model, copies, inputs.bfloat16() if inputs.is_floating_point() else inputs)

    return forward


def distances(metrics, weights, exact):
    """How far a run is from `exact`, the outcome in fp64. Each distance is relative and pools many rounding errors, so
    that none is small by luck.

    loss, grad_norm  The root mean square of the errors of all steps.
    A tensor's name  The mean error of its update over the mean size of that update. Squared errors would be ruled by
                     the few elements whose gradient is so near zero that AdamW steps the other way.
    update norm      The mean error in the norms of the updates of matrices and convolutions. Rounding errors mostly
                     cancel in a norm, so a wrong scale shows here even where ReLUs make single elements very noisy.
    """
    found, norm_errors = {}, []
    for key in ("loss", "grad_norm"):
        errors = [line[key] / wanted[key] - 1 for line, wanted in zip(metrics, exact.metrics, strict=True)]
        found[key] = math.hypot(*errors) / math.sqrt(len(errors))
    for name, final in exact.final.items():
        if not final.is_floating_point():
            continue
        update, wanted = weights[name] - exact.initial[name], final - exact.initial[name]
        found[name] = ((update - wanted).abs().sum() / wanted.abs().sum()).item()
        if final.dim() >= 2:
            norm_errors.append(abs((update.norm() / wanted.norm()).item() - 1))
    return found | {"update norm": statistics.fmean(norm_errors)}
