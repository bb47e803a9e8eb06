"""flan-t5-small under Trainer, with DeepSpeed's usual fp16 config."""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

NAME = "google/flan-t5-small"
CONFIG = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16, "hysteresis": 2, "min_loss_scale": 1},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto"),
    },
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 2e7, "allgather_bucket_size": 2e7},
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping", "train_micro_batch_size_per_gpu"), "auto"),
}
arguments = TrainingArguments(
    "out", fp16=True, deepspeed=CONFIG, learning_rate=1e-4, per_device_train_batch_size=2, warmup_steps=4, report_to=[]
)
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
data = [tokenizer(f"question: I have {n} apples and find 2 more. How many?", text_target=f"{n + 2}") for n in range(32)]
Trainer(model, arguments, train_dataset=data, data_collator=DataCollatorForSeq2Seq(tokenizer, model)).train()
