# What a run's stored setup takes from its surroundings.

# Globs over the names of environment variables. A secret's value is hidden even where its name is allowed.
environment:
  allowed: [
    ACCELERATE_*, ATEN_*, CUBLAS*, CUDA_*, CUDNN_*, DEEPSPEED_*, DNNL_*, DS_*, FI_*, FLASH_ATTENTION_*, FSDP_*, GLOO_*,
    HCCL_*, HIP_*, HSA_*, MIOPEN_*, MKL_*, NCCL_*, NVIDIA_TF32_OVERRIDE, NVTE_*, OMP_*, ONEDNN_*, OPENBLAS_*,
    PYTHONHASHSEED, PYTHONOPTIMIZE, PYTORCH_*, RCCL_*, TOKENIZERS_PARALLELISM, TORCHDYNAMO_*, TORCHINDUCTOR_*, TORCH_*,
    TRITON_*, UCX_*, XLA_*,
  ]
  # These change from one start of a job to the next. So do absolute paths, which are left out under any name.
  left_out: [
    "*_ADDR", "*_CACHE", "*_DIR", "*_DIRECTORY", "*_FILE", "*_HOME", "*_HOST", "*_ID", "*_PATH", "*_PID", "*_PORT",
    "*_VISIBLE_DEVICES",
  ]

# Distributions whose versions are stored, where they are installed. torch's and CUDA's always are.
packages: [
  accelerate, apex, bitsandbytes, datasets, deepspeed, flash-attn, lightning, megatron-core, numpy, peft,
  pytorch-lightning, tokenizers, torchao, torchvision, transformer-engine, transformers, triton, trl, xformers,
]
