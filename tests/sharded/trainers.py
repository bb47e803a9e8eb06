"""A model with a hand-written norm that overflows fp16, sharded by Trainer, by accelerate or by Lightning."""

import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

trainer, engine = [word for word in sys.argv[1:] if not word.startswith("--local")]


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        variance = (x * x).mean(-1, keepdim=True)  # norm
        return self.weight * x * torch.rsqrt(variance + 1e-4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(32, 64), RMSNorm(64), nn.Linear(64, 32)

    def forward(self, x):
        return self.down(F.gelu(self.norm(3000 * self.up(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(50, 32), Block(), nn.Linear(32, 50)

    def forward(self, tokens, labels):
        return {"loss": F.cross_entropy(self.head(self.block(self.embed(tokens))).float(), labels)}


torch.manual_seed(0)
data = [{"tokens": token, "labels": 7 * token % 50} for token in torch.randint(50, (256,))]
ZERO = {
    "fp16": {"enabled": True, "initial_scale_power": 10},
    "zero_optimization": {"stage": int(engine[-1]) if engine.startswith("zero") else 0, "reduce_bucket_size": 10_000},
}

if trainer == "transformers":
    from transformers import Trainer, TrainingArguments

    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    sharding = {"deepspeed": {**ZERO, **auto}}
    if engine.startswith("fsdp"):
        sharding = {"fsdp": True, "fsdp_config": {"version": int(engine[-1]), "transformer_layer_cls_to_wrap": "Block"}}
    options = {"learning_rate": 3e-3, "num_train_epochs": 4, "gradient_accumulation_steps": 2, "report_to": []}
    arguments = TrainingArguments("out", fp16=True, **options, **sharding)
    Trainer(Net(), arguments, train_dataset=data).train()
elif trainer == "accelerate":  # the launcher's options choose the engine
    from accelerate import Accelerator

    accelerator, model = Accelerator(), Net()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 8, shuffle=True))
    for _epoch in range(4):
        for batch in loader:
            loss = model(**batch)["loss"]
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
else:
    import lightning
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 3e-3)

    strategy = FSDPStrategy(auto_wrap_policy={Block}) if engine == "fsdp1" else DeepSpeedStrategy(stage=int(engine[-1]))
    fit = lightning.Trainer(strategy=strategy, devices=2, precision="16-mixed", max_epochs=4, logger=False).fit
    fit(Module(), DataLoader(data, 8, shuffle=True))
