"""A GPT with Megatron-Core's distributed optimizer, on GPUs: `torchrun --nproc-per-node 2 megatron_core.py`."""

import os

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

from monitor import TrainerMon
from monitor.demo import gpt

torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
if not torch.distributed.is_initialized():
    torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel()
tensor_parallel.model_parallel_cuda_manual_seed(0)

config = TransformerConfig(num_layers=2, hidden_size=32, num_attention_heads=2, use_cpu_initialization=True)
model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=256, max_sequence_length=32).cuda()
model = DistributedDataParallel(config, DistributedDataParallelConfig(use_distributed_optimizer=True), model)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, use_distributed_optimizer=True), [model])
batches = gpt.batches(gpt.SHAPES["tiny"], seed=torch.distributed.get_rank())

with TrainerMon(output_dir="runs/megatron").monitor([model], optimizer):
    for _ in range(10):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        batch = next(batches).cuda()
        positions = torch.arange(32).expand(len(batch), -1).cuda()
        model(batch[:, :-1], positions, None, labels=batch[:, 1:]).mean().backward()
        finalize_model_grads([model])
        optimizer.step()
