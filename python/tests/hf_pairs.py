"""An accelerated model beside its stock twin, to make the same change in both."""

import copy
import functools

import pytest
from test_hf import accelerated, assert_same, batch, distance, logits, small

torch = pytest.importorskip("torch")

cached_small = functools.cache(small)


def pair(family="llama", weights=None):
    stock = copy.deepcopy(cached_small(family))
    return accelerated(stock, weights), stock


def check(change, model, stock, run=logits):
    """Makes the change in both, with the same random numbers. It must change the logits."""
    before = run(model, batch())
    for each in (model, stock):
        torch.manual_seed(0)
        with torch.no_grad():
            change(each)
    expected = logits(stock, batch())
    assert before.shape != expected.shape or distance(before, expected) > 1e-3
    assert_same(run(model, batch()), expected)
    assert_same(run(model, batch()), expected)


def unpacked(model):
    """The names of the packed parameters that are tensors at the moment."""
    parameters = model.named_parameters()
    return [n for n, p in parameters if hasattr(p, "stored") and p.stored._tensor is not None]


def stock_products(model):
    with torch.profiler.profile() as profile:
        logits(model, batch())
    return {event.name for event in profile.events()} & {"aten::linear", "aten::mm", "aten::addmm"}


def layer(model):
    return model.model.layers[0]
