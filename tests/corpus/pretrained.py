"""Two real T5 checkpoints, fine-tuned on made-up arithmetic questions."""

import torch
from transformers import AutoTokenizer, T5ForConditionalGeneration

import amptune

THINGS = ("apples", "railway tickets", "unread letters", "jars of honey")


def losses(model, batch):
    return {"loss": model(**batch, use_cache=False).loss}


def _task(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    pairs = [
        (
            f"question: I have {n} {THINGS[n % 4]} and find {n % 5 + 2} more. How many now?",
            f"{n + n % 5 + 2} {THINGS[n % 4]}",
        )
        for n in range(3, 19)
    ]

    def collate(samples):
        questions, answers = zip(*samples)
        labels = tokenizer(list(answers), padding=True, return_tensors="pt").input_ids
        inputs = tokenizer(list(questions), padding=True, return_tensors="pt")
        return {**inputs, "labels": labels.masked_fill(labels == tokenizer.pad_token_id, -100)}

    return amptune.Task(
        model=T5ForConditionalGeneration.from_pretrained(name),
        dataset=pairs,
        losses=losses,
        optimizer=lambda parameters, lr: torch.optim.AdamW(parameters, lr),
        collate=collate,
    )


def flan_t5_small():
    return _task("google/flan-t5-small")


def t5_small():
    return _task("google-t5/t5-small")
