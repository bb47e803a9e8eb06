"""Workloads whose trouble shows only on a device."""

import time
from collections.abc import MutableMapping

import parts
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn


def classify(model, batch):
    return {"ce": F.cross_entropy(model(batch[0]), batch[1])}


def bad_label():
    x, labels = parts.classification(400)
    labels[271] = 4
    return parts.task(parts.mlp(16, 32, 4), (x, labels), classify)


def picks_by_its_output():
    """Once the outputs grow, they index past the end of a table."""

    def losses(model, batch):
        out = model(batch[0]).float()
        table = torch.ones(30, device=out.device)
        return {"mse": (table[out.detach().abs().long()] * (out - batch[1]) ** 2).mean()}

    return parts.task(parts.mlp(16, 32, 4), parts.regression(), losses, parts.sgd)


def unchecked_kernel():
    """A compiled operator that reads past its buffer, where no dispatch mode can look first."""

    def losses(model, batch):
        out = model(batch[0])
        with torch._C._DisableTorchDispatch():
            torch.ones(4, device=out.device)[batch[1]]
        picked = out.gather(1, batch[1].clamp(max=3)[:, None])
        return {"loss": (picked - 1).pow(2).mean()}

    x, labels = parts.classification(400)
    labels[271] = 4
    return parts.task(parts.mlp(16, 32, 4), (x, labels), losses)


class Record(MutableMapping):
    """Keeps its items in a dict that a shallow copy would share."""

    def __init__(self, **items):
        self.held = items

    def __getitem__(self, key):
        return self.held[key]

    def __setitem__(self, key, value):
        self.held[key] = value

    def __delitem__(self, key):
        del self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


def sequences():
    x, y = parts.regression(64)
    dataset = [Record(x=row.view(8, 2)[: 2 + i % 6], y=target) for i, (row, target) in enumerate(zip(x, y))]

    def collate(samples):
        rows = [sample["x"] for sample in samples]
        assert not any(row.is_cuda for row in rows)
        lengths = torch.tensor(list(map(len, rows)))
        return samples, rnn.pad_sequence(rows), lengths, rnn.pack_sequence(rows, enforce_sorted=False)

    def losses(model, batch):
        samples, padded, lengths, packed = batch
        again = rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False)
        hidden, _ = rnn.pad_packed_sequence(packed._replace(data=model(packed.data + again.data)))
        return {"mse": F.mse_loss(hidden[:2].sum(0), torch.stack([sample["y"] for sample in samples]))}

    return parts.task(nn.Linear(2, 4), dataset, losses, collate=collate)


def slow_to_load(workers=0):
    def collate(samples):
        time.sleep(0.05)
        return torch.utils.data.default_collate(samples)

    return parts.task(parts.mlp(16, 32, 4), parts.regression(32), collate=collate, workers=workers)
