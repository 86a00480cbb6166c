"""LoRA adapters on the demo's GPT, under Accelerate. Start it with `python` or `accelerate launch`."""

from itertools import islice

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model

from monitor import TrainerMon
from monitor.demo import gpt

shape, accelerator = gpt.SHAPES["tiny"], Accelerator(gradient_accumulation_steps=2)
model = get_peft_model(gpt.GPT(shape), LoraConfig(r=4, target_modules=["qkv", "up"]))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))

with TrainerMon(output_dir="runs/lora").monitor(model, optimizer):
    for batch in islice(gpt.batches(shape, seed=accelerator.process_index), 40):
        with accelerator.accumulate(model):
            accelerator.backward(gpt.loss_of(model, batch.to(accelerator.device)))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
