"""A loss that is always finite, and whose gradient is NaN on sample 37 alone, in batches of many kinds."""

from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import amptune


class ItemsAsAttributes(dict):
    __getattr__ = dict.__getitem__


class OwnNamespace(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


class ReadOnly(Mapping):
    __slots__ = ("_items",)

    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


def batch_encoding(items):
    from transformers import BatchEncoding

    return BatchEncoding(items)


KINDS = {kind.__name__: kind for kind in (dict, OrderedDict, UserDict, ItemsAsAttributes, OwnNamespace, ReadOnly)}
KINDS.update(defaultdict=lambda items: defaultdict(list, items), proxy=MappingProxyType)


def length_at_zero(kind="dict", lazy=False):
    make = batch_encoding if kind == "BatchEncoding" else KINDS[kind]
    generator = torch.Generator().manual_seed(0)
    samples = [torch.randn(2 + index % 3, 4, generator=generator) for index in range(64)]
    samples[37].zero_()
    first, own_class = nn.LazyLinear(8, bias=False) if lazy else nn.Linear(4, 8, bias=False), type(make({"x": 0}))

    def losses(model, batch):
        assert type(batch) is own_class
        out = model["first"]((batch.x if kind in ("ItemsAsAttributes", "OwnNamespace") else batch["x"]).sum(1))
        length = out.float().pow(2).sum(1).sqrt().mean()
        return {"length": length, "spread": model["norm"](out).float().pow(2).mean()}

    model = nn.ModuleDict({"first": first, "norm": nn.LazyBatchNorm1d() if lazy else nn.BatchNorm1d(8)})
    return amptune.Task(model, samples, losses, torch.optim.SGD, lambda rows: make({"x": pad_sequence(rows, True)}))
