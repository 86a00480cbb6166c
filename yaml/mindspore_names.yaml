# MindSpore's words for what PyTorch calls otherwise. With these, `compare` and `diff` line up a run and its port.
# A name is translated only if the PyTorch run lacks it, and has the translation. Of several, the first such counts.

parameters:
  gamma: [weight]
  beta: [bias]
  embedding_table: [weight]
  w: [weight]

optimizer_state:
  moment1: [exp_avg]
  moment2: [exp_avg_sq, exp_inf]
  moments1: [exp_avg]
  moments2: [exp_avg_sq]
  vhat: [max_exp_avg_sq]
  moments: [momentum_buffer]
  momentum_buf: [momentum_buffer]
  accum: [momentum_buffer, sum, square_avg]
  accum_update: [acc_delta]
  ms: [square_avg]
  mg: [grad_avg]
  moment: [momentum_buffer]
  mean_square: [square_avg]
  mean_grad: [grad_avg]

# Attributes of a cell.
settings:
  epsilon: [eps]
  in_channels: [in_features]
  out_channels: [out_features]
  vocab_size: [num_embeddings]
  embedding_size: [embedding_dim]
  group: [groups]
  alpha: [negative_slope]
  axis: [dim]

# Of cells and of optimizers.
classes:
  Dense: Linear
  SequentialCell: Sequential
  CellList: ModuleList
  CellDict: ModuleDict
  HSwish: Hardswish
  HSigmoid: Hardsigmoid
  Momentum: SGD

# Globs over the keys of a setup that say nothing about a port, though both runs have them.
# `padding` counts only under some values of MindSpore's `pad_mode`, and one seed gives each framework other numbers.
# MindSpore needs an older NumPy, and sets that variable when it is imported.
incomparable: [seed, script, parallel.backend, "model.*.padding", versions.numpy, env.HCCL_CONNECT_TIMEOUT]
