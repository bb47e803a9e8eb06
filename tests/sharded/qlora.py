"""QLoRA: adapters on a public model whose base is quantised by bitsandbytes, to 4 or to 8 bits."""

import sys

import torch
from bitsandbytes.optim import PagedAdamW8bit
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

NAME = "distilbert/distilgpt2"
quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
if sys.argv[1] == "8":
    quantised = BitsAndBytesConfig(load_in_8bit=True)
model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=quantised, device_map={"": 0})
model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
model = get_peft_model(model, LoraConfig(r=4, target_modules=["c_attn"], task_type="CAUSAL_LM")).train()
tokenizer = AutoTokenizer.from_pretrained(NAME)
texts = [tokenizer(f"{n} and one more make {n + 1}", return_tensors="pt").input_ids[0] for n in range(10, 42)]
optimizer = PagedAdamW8bit([weight for weight in model.parameters() if weight.requires_grad], 2e-3)
for _epoch in range(10):
    for tokens in torch.utils.data.DataLoader(texts, 2, shuffle=True):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens.cuda(), labels=tokens.cuda(), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
