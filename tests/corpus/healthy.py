"""Workloads that look alarming and are fine."""

import torch
from parts import Around, Dial, adam, classification, mlp, mse, regression, sgd, task, uniform
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Causal(nn.Module):
    def __init__(self, additive):
        super().__init__()
        self.additive = additive

    def forward(self, x):
        tokens = x.view(-1, 4, 4)
        scores, future = tokens @ tokens.transpose(1, 2), torch.ones(4, 4, device=x.device).triu(1)
        if self.additive:  # -1e9 becomes -inf in fp16, which is all that it was meant to be
            scores = scores + future.to(scores.dtype) * -1e9
        else:
            scores = scores.masked_fill(future.bool(), float("-inf"))
        return (scores.softmax(-1) @ tokens).flatten(1)


def infinite_mask():
    return task(Around(Causal(additive=False)), regression())


def additive_mask():
    return task(Around(Causal(additive=True)), regression())


class Buckets(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Embedding(8, 16)

    def forward(self, x, distance):
        far = (2 + torch.log(distance.float() / 2)).long().clamp(max=7)
        return x + 0.1 * self.bias(torch.where(distance < 2, distance, far))


def masked_log():
    x, y = regression()
    return task(Around(Buckets()), (x, (6 * uniform(256)).long(), y))


def soft_labels():
    def losses(model, batch):
        wanted = F.one_hot(batch[1], 4).float()
        entropy = (wanted * wanted.log()).nan_to_num(0.0).sum(1)
        return {"kl": (entropy - (wanted * model(batch[0]).log_softmax(1)).sum(1)).mean()}

    return task(mlp(16, 64, 4), classification(), losses)


def summed_loss():
    return task(mlp(16, 64, 4), regression(), lambda m, b: {"sse": 100 * F.mse_loss(m(b[0]), b[1], reduction="sum")})


def large_targets():
    x, y = regression()
    return task(mlp(16, 64, 64, 4), (x, y), lambda m, b: {"mse": F.mse_loss(m(b[0]) * 200, b[1] * 200)})


def outlying_targets():
    x, y = regression()
    y[::37] *= 60
    return task(mlp(16, 64, 4), (x, y))


def noisy_labels():
    x, labels = classification()
    labels[::3] = 0
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 4))
    return task(model, (x, labels), lambda m, b: {"ce": F.cross_entropy(m(b[0]), b[1])}, sgd)


def _pretrained(model, tensors, losses):
    optimizer = adam(model.parameters(), 1e-2)
    for _ in range(300):
        optimizer.zero_grad()
        sum(losses(model, tensors).values()).backward()
        optimizer.step()
    return task(model, tensors, losses)


def converged_regression():
    return _pretrained(mlp(16, 64, 4), regression(64), mse)


def converged_classifier():
    return _pretrained(mlp(16, 64, 4), classification(64), lambda m, b: {"ce": F.cross_entropy(m(b[0]), b[1])})


class OwnBlock(nn.Module):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            loud = x.float() * 1e6
            return (loud @ torch.eye(16, device=x.device)) / 1e6


def own_fp32_block():
    return task(Around(OwnBlock()), regression())


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)

    @torch.autocast("cuda", enabled=False)
    def loud(self, x):
        return self.inner(x.float() * 1e6) / 1e6

    def forward(self, x):
        return checkpoint(lambda x: self.loud(self.inner(x)), x, use_reentrant=False)


def own_fp32_method():
    return task(Around(Recomputed()), regression())


class Twins(nn.Module):
    """Queries that start out all but equal, so that which one wins is a matter of rounding."""

    def __init__(self):
        super().__init__()
        self.net, self.queries = mlp(16, 64, 16), nn.Linear(16, 6 * 4)
        with torch.no_grad():
            for parameter in (self.queries.weight, self.queries.bias):
                parameter.copy_(torch.cat([parameter[:4]] * 6) + 1e-4 * torch.randn_like(parameter))

    def forward(self, x):
        return self.queries(self.net(x)).view(-1, 6, 4)


def matching_ties():
    def losses(model, batch):
        boxes, total = model(batch[0]), 0
        for own, truth in zip(boxes, torch.stack([batch[1], -batch[1]], 1)):
            cost = (own[:, None] - truth.to(own.dtype)).abs().mean(-1)
            rows, columns = linear_sum_assignment(cost.detach().float().cpu())
            total = total + F.l1_loss(own[torch.as_tensor(rows)], truth[torch.as_tensor(columns)])
        return {"boxes": total / len(boxes)}

    return task(Twins(), regression(), losses)


def top_k_ties():
    def losses(model, batch):
        boxes = model(batch[0])
        chosen = boxes[..., 0].topk(2, dim=1).indices
        return {"boxes": (boxes.gather(1, chosen[..., None].expand(-1, -1, 4)) - batch[1][:, None]).pow(2).mean()}

    return task(Twins(), regression(), losses)


class RunningNormaliser(nn.Module):
    """State that no state dict holds, and that appears only in the first forward pass."""

    def forward(self, x):
        self.level = 0.5 * getattr(self, "level", 100.0) + 0.5
        return x / self.level


def hidden_state():
    return task(Around(RunningNormaliser()), regression())


def hardest_pairs():
    """Ties that no index shows: amax and amin pick their winner only in the backward pass."""

    def losses(model, batch):
        points = F.normalize(model(batch[0]), dim=1)
        distance, same = 1 - points @ points.T, batch[1][:, None] == batch[1]
        return {"triplet": F.relu((distance * same).amax(1) - distance.masked_fill(same, 9.0).amin(1) + 0.2).mean()}

    return task(mlp(16, 64, 16), classification(), losses)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(20, 16), nn.LSTM(16, 16, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.out = nn.Linear(16, 20)

    def forward(self, tokens):
        return self.out(self.encoder(self.lstm(self.embed(tokens))[0], src_key_padding_mask=tokens == 0))


def stock_layers():
    tokens = (1 + 19 * uniform(128, 8)).long()
    tokens[::2, 5:] = 0
    return task(Sequences(), (tokens,), lambda m, b: {"ce": F.cross_entropy(m(b[0]).flatten(0, 1), b[0].flatten())})


def settling_gain():
    """Climbs from 500 to 15,500 in its first steps, and stays there."""

    def losses(model, batch):
        return {**mse(model, batch), "gain": (model.part.amount - 0.05) ** 2 * 100}

    return task(Around(Dial(300_000)), regression(), losses)


def weights_before_a_norm():
    """Weights before a norm get large gradients only while they are small."""
    x, y = classification()
    model = nn.Sequential(nn.Linear(16, 8, bias=False), nn.BatchNorm1d(8), mlp(8, 64, 4))
    model[0].weight.data *= 0.012
    return task(model, (1000 + 300 * x, y), lambda m, b: {"ce": 20 * F.cross_entropy(m(b[0]), b[1])}, sgd)
