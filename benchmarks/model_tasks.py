"""Public pretrained models, each as a small fine-tune: on the sentences below, spoken or written, or on photographs."""

import subprocess
import wave
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional as F

import amptune

SENTENCES = [
    "The train left the station ten minutes late.",
    "She planted three rows of beans behind the shed.",
    "Nobody expected the river to rise so quickly.",
    "Please send the report to the office by Friday.",
    "The soup was cold, and the bread was stale.",
    "Our team won the match in the last minute.",
    "He keeps his old letters in a wooden box.",
    "The museum opens at nine and closes at five.",
]
SAMPLE_RATE = 16_000


def _task(model: Any, dataset: Any, collate: Any = None, **options: Any) -> amptune.Task:
    def losses(model: Any, batch: Any) -> dict[str, torch.Tensor]:
        return {"loss": model(**batch, **options).loss}

    return amptune.Task(model.float(), dataset, losses, torch.optim.AdamW, collate=collate)


def _tokens(tokenizer: Any, texts: list[str]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """The inputs, and the same tokens as labels."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    return dict(inputs), inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)


def classifier(name: str, coco: str) -> amptune.Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=2, ignore_mismatched_sizes=True
    )

    def collate(texts: list[str]) -> dict[str, torch.Tensor]:
        return {**_tokens(tokenizer, texts)[0], "labels": torch.tensor([len(text) % 2 for text in texts])}

    return _task(model, SENTENCES, collate)


def language_model(name: str, coco: str) -> amptune.Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM

    def collate(texts: list[str]) -> dict[str, torch.Tensor]:
        inputs, labels = _tokens(tokenizer, texts)
        return {**inputs, "labels": labels}

    return _task(kind.from_pretrained(name), SENTENCES, collate, use_cache=False)


def image_classifier(name: str, coco: str) -> amptune.Task:
    from PIL import Image

    def pixels(file: Path) -> torch.Tensor:
        values = torch.from_numpy(np.array(Image.open(file).convert("RGB").resize((224, 224))))
        return (values.permute(2, 0, 1) / 255 - 0.45) / 0.25

    files = sorted(Path(coco, "train2017").iterdir())[:4]
    samples = [{"pixel_values": pixels(file), "labels": number % 2} for number, file in enumerate(files)]
    return _task(transformers.AutoModelForImageClassification.from_pretrained(name), samples)


def _spoken(text: str) -> np.ndarray:
    """Two seconds of it, from Debian's espeak-ng."""
    sound = subprocess.run(["espeak-ng", "--stdout", "-s", "260", text], capture_output=True, check=True).stdout
    with wave.open(BytesIO(sound)) as file:
        values = torch.tensor(np.frombuffer(file.readframes(10**6), np.int16) / 2**15).float()
        resampled = F.interpolate(values[None, None], scale_factor=SAMPLE_RATE / file.getframerate(), mode="linear")
    return np.resize(resampled[0, 0].numpy(), 2 * SAMPLE_RATE)


def recogniser(name: str, coco: str) -> amptune.Task:
    processor, by_letter = transformers.AutoProcessor.from_pretrained(name), "wav2vec2" in name
    kind = transformers.AutoModelForCTC if by_letter else transformers.AutoModelForSpeechSeq2Seq
    texts = [text.upper().replace(".", "") if by_letter else text for text in SENTENCES[:4]]
    sounds = dict(zip(texts, map(_spoken, SENTENCES)))

    def collate(texts: list[str]) -> dict[str, torch.Tensor]:
        inputs = processor.feature_extractor([sounds[t] for t in texts], sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return {**inputs, "labels": _tokens(processor.tokenizer, texts)[1]}

    # This checkpoint has no weights for the masks of pre-training.
    return _task(kind.from_pretrained(name, **{"mask_time_prob": 0.0} if by_letter else {}), texts, collate)
