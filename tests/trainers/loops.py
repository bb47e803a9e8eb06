"""The end of a script for each trainer. It trains `model` on `dataset`, by `loss_of(model, batch)`, at `LR` in `BATCH`es."""

TRAINER = """
import transformers

class Own(transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return loss_of(model, inputs)

arguments = transformers.TrainingArguments(
    "out", fp16=HALF == "fp16", bf16=HALF == "bf16", learning_rate=LR, per_device_train_batch_size=BATCH, max_steps=STEPS,
    remove_unused_columns=False, report_to=[], save_strategy="no", disable_tqdm=True, lr_scheduler_type="constant",
)
Own(model, arguments, data_collator=torch.utils.data.default_collate, train_dataset=dataset, callbacks=CALLBACKS).train()
"""
ACCELERATE = """
from accelerate import Accelerator

accelerator = Accelerator(mixed_precision=HALF)
loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True)
prepared, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), LR), loader)
for epoch in range(-(-STEPS // len(loader))):
    for batch in loader:
        with accelerator.accumulate(prepared):
            accelerator.backward(loss_of(prepared, batch))
            accelerator.clip_grad_norm_(prepared.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
"""
LIGHTNING = """
import lightning

class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, index):
        self.log("loss", loss := loss_of(self.model, batch))
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), LR)

precision = {"fp16": "16-mixed", "bf16": "bf16-mixed", None: "32-true"}[HALF]
trainer = lightning.Trainer(precision=precision, max_steps=STEPS, callbacks=CALLBACKS, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(Lit(), torch.utils.data.DataLoader(dataset, BATCH, shuffle=True))
"""
MANUAL = LIGHTNING.replace("model.train()", "model.train()\n        self.automatic_optimization = False").replace(
    "return loss", "self.optimizers().zero_grad()\n        self.manual_backward(loss)\n        self.optimizers().step()"
)
FABRIC = """
import lightning

fabric = lightning.Fabric(precision={"fp16": "16-mixed", "bf16": "bf16-mixed", None: "32-true"}[HALF])
prepared, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), LR))
loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(dataset, BATCH, shuffle=True))
for epoch in range(-(-STEPS // len(loader))):
    for batch in loader:
        optimizer.zero_grad()
        fabric.backward(loss_of(prepared, batch))
        optimizer.step()
"""
LOOPS = {"transformers": TRAINER, "accelerate": ACCELERATE, "lightning": LIGHTNING, "manual": MANUAL, "fabric": FABRIC}


def options(half="fp16", lr=3e-3, batch=16, steps=200):
    return f"\nHALF, LR, BATCH, STEPS, CALLBACKS = {half!r}, {lr}, {batch}, {steps}, []\n"
