# Each line lists the spellings of one setting in Megatron, Hugging Face and DeepSpeed, as `trainermon diff` keys.
# Two are matched when each side has only its own. Settings with other units or the opposite sense are not listed.

# The model
- [num_layers, num_hidden_layers, n_layer, n_layers]
- [hidden_size, n_embd, d_model]
- [ffn_hidden_size, intermediate_size, n_inner, d_ff]
- [num_attention_heads, n_head, n_heads, num_heads]
- [num_query_groups, num_key_value_heads, n_kv_heads]
- [kv_channels, head_dim]
- [max_position_embeddings, n_positions]
- [norm_epsilon, layernorm_epsilon, layer_norm_epsilon, layer_norm_eps, rms_norm_eps]
- [rotary_base, rope_theta]
- [rotary_percent, partial_rotary_factor, rotary_pct]
- [init_method_std, initializer_range]
- [attention_dropout, attention_probs_dropout_prob, attn_pdrop]
- [hidden_dropout, hidden_dropout_prob, resid_pdrop]
- [num_experts, num_local_experts, n_routed_experts]
- [moe_router_topk, num_experts_per_tok]
- [moe_ffn_hidden_size, moe_intermediate_size]
- [moe_aux_loss_coeff, router_aux_loss_coef]

# Batches and length
- [micro_batch_size, per_device_train_batch_size, train_micro_batch_size_per_gpu]
- [global_batch_size, train_batch_size]
- [seq_length, max_seq_length, max_seq_len, block_size, model_max_length]
- [train_iters, max_steps, max_train_steps]
- [epochs, num_train_epochs]
- [num_workers, dataloader_num_workers]

# The optimizer and its schedule
- [lr, learning_rate, optimizer.params.lr]
- [weight_decay, optimizer.params.weight_decay]
- [adam_eps, adam_epsilon, optimizer.params.eps]
- [clip_grad, max_grad_norm, gradient_clipping]
- [lr_decay_style, lr_scheduler_type]
- [lr_warmup_iters, warmup_steps, num_warmup_steps, scheduler.params.warmup_num_steps]
- [lr_warmup_fraction, warmup_ratio]
- [lr_decay_iters, scheduler.params.total_num_steps]

# Precision and memory
- [bf16, bf16.enabled, bfloat16.enabled]
- [fp16, fp16.enabled]
- [loss_scale, fp16.loss_scale]
- [loss_scale_window, fp16.loss_scale_window]
- [min_loss_scale, fp16.min_loss_scale]
- [hysteresis, fp16.hysteresis]
- [checkpoint_activations, gradient_checkpointing]
- [zero_stage, zero_optimization.stage, launcher.zero_stage]
- [gradient_accumulation_steps, launcher.gradient_accumulation_steps]
- [tensor_model_parallel_size, tensor_parallel.autotp_size, tp_size]
- [deepspeed_config, launcher.deepspeed_config_file]

# Logging and saving
- [log_interval, logging_steps, steps_per_print]
- [save_interval, save_steps]
- [eval_interval, eval_steps]
- [save, output_dir]
- [tensorboard_dir, logging_dir, tensorboard.output_path]

# Launchers
- [launcher.nproc_per_node, launcher.num_gpus, launcher.local_worker_num]
- [launcher.nnodes, launcher.num_nodes, launcher.num_machines, launcher.nodes]
- [launcher.node_rank, launcher.machine_rank]
- [launcher.master_addr, launcher.main_process_ip]
- [launcher.master_port, launcher.main_process_port]
- [launcher.num_processes, launcher.worker_num, launcher.ntasks, launcher.np]
