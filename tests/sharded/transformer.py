"""A language model with what larger scripts have: tied weights, checkpoints of both kinds, a schedule and a validation.

Its gate can be made to overflow from some step on.
"""

import argparse
import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("engine", choices=["fully_shard", "zero3"])
parser.add_argument("--spike-at", type=int, default=-1, help="from this step on the scores are large")
parser.add_argument("--allowlist")
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()
on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(32, 32)

    def forward(self, x, heat):
        weights = (self.scores(x).tanh() * heat).exp()  # gate
        return x * weights / weights.sum(-1, keepdim=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention, self.gate = nn.LayerNorm(32), nn.MultiheadAttention(32, 2, batch_first=True), Gate()

    def mix(self, x):
        h = F.layer_norm(x, (32,), self.norm.weight, self.norm.bias)
        return x + self.attention(h, h, h, need_weights=False)[0]

    def forward(self, x, heat):
        x = checkpoint(self.mix, x, use_reentrant=False)
        return x + self.gate(x, heat)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(40, 32), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(32, 40, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, tokens, heat=1):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, heat)
        return self.head(x)


torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randint(40, (128, 8)))
if args.engine == "zero3":
    import deepspeed

    if not on_gpu:
        type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed()
    config = {
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": 4,
        "fp16": {"enabled": True, "initial_scale_power": 14},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 5e-3, "warmup_num_steps": 10}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 10**5},
    }
    making = deepspeed.zero.Init(config_dict_or_path=config)
else:
    dist.init_process_group("nccl" if on_gpu else "gloo")
    making = contextlib.nullcontext()
with making:
    model = Model()
if args.allowlist:
    import amptune

    amptune.apply(model, args.allowlist)

if args.engine == "zero3":
    adam = torch.optim.Adam(model.parameters(), 5e-3)
    model, _, loader, _ = deepspeed.initialize(model=model, optimizer=adam, training_data=data, config=config)
else:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

    for part in (*model.blocks, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float32))
    assert isinstance(model, FSDPModule)
    model.set_modules_to_forward_prefetch([model.blocks[0]])
    adam, scaler = torch.optim.Adam(model.parameters(), 5e-3), torch.amp.GradScaler(device.type, init_scale=2**14)
    loader = torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data))

step = 0
for epoch in range(5):
    for (tokens,) in loader:
        tokens = tokens.to(device)
        logits = model(tokens, 40 if 0 <= args.spike_at <= step else 1)
        loss = F.cross_entropy(logits.flatten(0, 1).float(), (3 * tokens.flatten()) % 40)
        step += 1
        if args.engine == "zero3":
            model.backward(loss)
            model.step()
            continue
        scaler.scale(loss).backward()
        scaler.unscale_(adam)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
        scaler.step(adam)
        scaler.update()
        adam.zero_grad()
    with torch.no_grad():
        model(data.tensors[0][:4].to(device))
    if args.engine == "zero3":
        model.save_checkpoint("saved")
    else:
        dcp.save(model.state_dict(), checkpoint_id=f"saved-{epoch}")
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item():.3f}")
