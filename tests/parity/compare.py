"""What it means for a run in fp32 to match the reference in fp64.

Beside each tolerance is the largest error of the quick tests, with the AVX2 kernels and with the portable ones. The
tolerance is four to eleven times that, which leaves room for processors that sum in yet another order.
"""

import pytest
import torch

EPSILON = torch.finfo(torch.float32).eps

# Relative errors.
LOSS_TOLERANCE = 5e-7  # The largest is 1.2e-7.
NORM_TOLERANCE = 2e-6  # The largest is 5.1e-7.
# The error of a weight, relative to the largest change in its tensor. The largest are 1.5e-6 and 1.8e-5. AdamW divides
# by each gradient's own size, so its worst error depends on how near to zero the smallest gradient happens to fall.
UPDATE_TOLERANCE = {"sgd": 1e-5, "adamw": 2e-4}
# The slow tests' published models are far deeper and wider, and get this for every relative error.
PUBLISHED_TOLERANCE = 1e-4


def close_to(expected):
    """Matches a loss, or another mean over samples."""
    return pytest.approx(expected, rel=LOSS_TOLERANCE)


def assert_same_metrics(run, expected, loss_tolerance=LOSS_TOLERANCE, norm_tolerance=NORM_TOLERANCE):
    for key, tolerance in {"step": 0, "lr": EPSILON, "loss": loss_tolerance, "grad_norm": norm_tolerance}.items():
        wanted = pytest.approx([line[key] for line in expected.metrics], rel=tolerance, abs=0)
        assert [line[key] for line in run.metrics()] == wanted, key


def assert_same_tensors(weights, expected, tolerance=None):
    """A tensor that the reference left alone must be identical."""
    optimizer = expected.recipe.optimizer
    assert weights.keys() == expected.final.keys()
    for name, final in expected.final.items():
        assert (weights[name].dtype, weights[name].shape) == (torch.float32, final.shape), name
        change = (final - expected.initial[name]).abs().max().item()
        # Storing a weight in fp32 rounds it once in each step, however little it changes.
        rounding = len(expected.metrics) * EPSILON / 2 * final.abs() if change else 0
        error = (weights[name] - final).abs() - rounding
        if optimizer == "adamw" and name.endswith("c_attn.bias"):
            # Softmax ignores the key bias, so its gradient is rounding noise, which AdamW scales up to whole steps.
            query, _, value = error.chunk(3)
            error = torch.cat([query, value])
        assert error.max().item() <= (tolerance or UPDATE_TOLERANCE[optimizer]) * change, name


def assert_same_weights(run, expected):
    assert_same_tensors(run.weights(), expected)


def assert_same_training(run, expected):
    assert_same_metrics(run, expected)
    assert_same_weights(run, expected)
