"""Real checkpoints, fine-tuned on made-up arithmetic questions."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, T5ForConditionalGeneration

import amptune

THINGS = ("apples", "railway tickets", "unread letters", "jars of honey")


def losses(model, batch):
    return {"loss": model(**batch, use_cache=False).loss}


def _pairs():
    return [
        (
            f"question: I have {n} {THINGS[n % 4]} and find {n % 5 + 2} more. How many now?",
            f"{n + n % 5 + 2} {THINGS[n % 4]}",
        )
        for n in range(3, 19)
    ]


def _task(name):
    tokenizer = AutoTokenizer.from_pretrained(name)

    def collate(samples):
        questions, answers = zip(*samples)
        labels = tokenizer(list(answers), padding=True, return_tensors="pt").input_ids
        inputs = tokenizer(list(questions), padding=True, return_tensors="pt")
        return {**inputs, "labels": labels.masked_fill(labels == tokenizer.pad_token_id, -100)}

    return amptune.Task(
        model=T5ForConditionalGeneration.from_pretrained(name),
        dataset=_pairs(),
        losses=losses,
        optimizer=lambda parameters, lr: torch.optim.AdamW(parameters, lr),
        collate=collate,
    )


def flan_t5_small():
    return _task("google/flan-t5-small")


def t5_small():
    return _task("google-t5/t5-small")


def distilgpt2():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")

    def collate(samples):
        inputs = tokenizer([" ".join(pair) for pair in samples], padding=True, return_tensors="pt")
        return {**inputs, "labels": inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)}

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return amptune.Task(model, _pairs(), losses, torch.optim.AdamW, collate=collate)
