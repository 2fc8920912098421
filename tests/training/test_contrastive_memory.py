"""Contrastive accumulation holds one micro-batch's activations at a time."""

import weakref

import torch
from torch.autograd.graph import saved_tensors_hooks

from capsight.models.hardware import choose_hardware
from capsight.training.distributed.world import SINGLE_PROCESS
from capsight.training.step import _cache_gradients
from support import targets_of, tiny_config


class Saved:
    def __init__(self, tensor):
        self.tensor = tensor.detach()


def test_each_graph_is_freed_before_the_next_is_built(corpus):
    network = corpus.bundle(tiny_config({"model.objective": "contrastive"})).network.train()
    batch = (torch.randn(2, 3, 48, 48), targets_of(network, [[1, 5, 2]], [[1, 6, 2]]))
    alive, before_each, after_each = weakref.WeakSet(), [], []
    network.backbone.register_forward_pre_hook(lambda *_: before_each.append(len(alive)))
    network.backbone.register_forward_hook(lambda *_: after_each.append(len(alive)))

    def pack(tensor):
        alive.add(saved := Saved(tensor))
        return saved

    with saved_tensors_hooks(pack, lambda saved: saved.tensor):
        _cache_gradients(
            network, [batch] * 3, 6, choose_hardware("cpu"), SINGLE_PROCESS, lambda _: 0
        )
    assert (before_each, min(after_each) > 0) == ([0, 0, 0], True)
