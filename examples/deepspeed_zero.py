"""The demo's GPT under ZeRO 3: `torchrun --nproc-per-node 2 deepspeed_zero.py`. On CPUs, set DS_ACCELERATOR=cpu."""

from itertools import islice

import deepspeed

from monitor import TrainerMon
from monitor.demo import gpt

shape = gpt.SHAPES["tiny"]
model, optimizer = gpt.build(shape)
config = {
    "train_micro_batch_size_per_gpu": shape.batch,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

with TrainerMon(output_dir="runs/zero").monitor(engine, engine.optimizer):
    for batch in islice(gpt.batches(shape, seed=engine.global_rank), 20):
        engine.backward(gpt.loss_of(engine, batch.to(engine.device)))
        engine.step()
