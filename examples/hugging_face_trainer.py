"""A small GPT-2 under Hugging Face's Trainer. Look at it with `tensorboard --logdir out/runs`."""

from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from monitor.integrations.transformers import TrainerMonCallback

text = torch.tensor(list(Path(torch.nn.modules.module.__file__).read_bytes()[:32_000])).view(-1, 32)
config = GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
Trainer(
    GPT2LMHeadModel(config),
    TrainingArguments("out", max_steps=20, gradient_accumulation_steps=2, learning_rate=1e-3, save_strategy="no"),
    train_dataset=[{"input_ids": line, "labels": line} for line in text],
    callbacks=[TrainerMonCallback()],
).train()
