# What a trace records at `level: ops`. The config's `trace.add` and `trace.exclude` change this for one run.
# A name stands for the function of that name, and its in-place form, in each of these that has one.
namespaces:
  torch: torch
  Tensor: torch.Tensor
  functional: torch.nn.functional
  linalg: torch.linalg
  special: torch.special
  fft: torch.fft

computations:
  arithmetic: [
    abs, add, addcdiv, addcmul, clamp, clamp_max, clamp_min, clip, copysign, div, divide, fmax, fmin, hypot, ldexp, lerp,
    maximum, minimum, mul, multiply, nan_to_num, neg, negative, pow, float_power, reciprocal, rsqrt, rsub, sqrt, square, sub,
    subtract, true_divide, __pow__, __ipow__, __rpow__, __rsub__, __rdiv__, __idiv__, _foreach_add, _foreach_div, _foreach_mul,
  ]
  transcendental: [
    acos, acosh, asin, asinh, atan, atan2, atanh, cos, cosh, digamma, erf, erfc, erfinv, exp, exp2, expit, expm1, gammaln,
    lgamma, log, log10, log1p, log2, logaddexp, logit, ndtr, sin, sinc, sinh, tan, xlogy, xlog1py,
    arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh,
    angle, complex, polar, fft, ifft, rfft, irfft, fft2, ifft2, rfft2, irfft2, fftn, ifftn, rfftn, irfftn, stft, istft,
  ]
  logic: [
    all, any, eq, ge, gt, le, lt, ne, isfinite, isin, isinf, isnan, logical_and, logical_not, logical_or, logical_xor,
    bitwise_and, bitwise_not, bitwise_or, bitwise_xor, __and__, __or__, __xor__, __invert__, __eq__,
  ]
  reductions: [
    amax, amin, aminmax, argmax, argmin, argsort, bincount, count_nonzero, cummax, cummin, cumprod, cumsum, diff,
    kthvalue, logcumsumexp, logsumexp, max, mean, median, min, nanmean, nansum, norm, matrix_norm, vector_norm, prod, quantile,
    sort, std, std_mean, sum, topk, trace, var, var_mean, cov, corrcoef, _foreach_norm,
  ]
  products: [
    addbmm, addmm, addmv, baddbmm, bilinear, bmm, cdist, cross, dot, einsum, inner, kron, linear, matmul, __matmul__,
    __rmatmul__, mm, multi_dot, mv, outer, tensordot, _grouped_mm, _scaled_mm, cholesky, cholesky_solve, det, eigh, eigvalsh,
    inv, inverse, logdet, lstsq, matrix_exp, pinv, qr, slogdet, solve, solve_triangular, svd, svdvals,
  ]
  layers: [
    conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d, embedding, embedding_bag, batch_norm,
    group_norm, instance_norm, layer_norm, local_response_norm, normalize, rms_norm, _weight_norm, gru, gru_cell, lstm,
    lstm_cell, rnn_relu, rnn_tanh, multi_head_attention_forward, scaled_dot_product_attention, avg_pool1d, avg_pool2d,
    avg_pool3d, max_pool1d, max_pool2d, max_pool3d, adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d,
    adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d, affine_grid, fold, grid_sample, interpolate, pad,
    pixel_shuffle, pixel_unshuffle,
  ]
  activations: [
    celu, elu, gelu, glu, hardsigmoid, hardswish, hardtanh, leaky_relu, log_softmax, logsigmoid, mish, prelu, relu, relu6,
    selu, sigmoid, silu, softmax, softmin, softplus, softsign, tanh, threshold,
  ]
  losses: [
    binary_cross_entropy, binary_cross_entropy_with_logits, cosine_embedding_loss, cosine_similarity, cross_entropy, ctc_loss,
    gaussian_nll_loss, hinge_embedding_loss, huber_loss, kl_div, l1_loss, margin_ranking_loss, mse_loss, nll_loss,
    pairwise_distance, poisson_nll_loss, smooth_l1_loss, triplet_margin_loss,
  ]
  random: [
    alpha_dropout, bernoulli, dropout, dropout1d, dropout2d, dropout3d, gumbel_softmax, multinomial, normal, poisson, rand,
    randint, randn, randperm, rrelu,
  ]
  moving: [
    __getitem__, __setitem__, bucketize, cat, clone, concat, concatenate, diag, diag_embed, flip, gather, hstack, index_add,
    index_copy, index_fill, index_put, index_select, masked_fill, masked_scatter, masked_select, nonzero, one_hot, repeat,
    repeat_interleave, roll, scatter, scatter_add, scatter_reduce, searchsorted, stack, take, take_along_dim, tile, tril, triu,
    unique, vstack, where,
  ]
  casts: [bfloat16, bool, double, float, half, int, long, to, type_as]
  constants: [arange, eye, full, linspace, ones, zeros]

# These groups are recorded too, and also hold at `level: aten`.

# They change no value, so nothing is measured.
views: [
  broadcast_to, chunk, contiguous, diagonal, expand, expand_as, flatten, movedim, narrow, permute, reshape, reshape_as, select,
  split, squeeze, swapaxes, t, tensor_split, transpose, unbind, unflatten, unsqueeze, view, view_as, view_as_complex,
  view_as_real, _unsafe_view, unsafe_split, unsafe_chunk, record_stream, set_, resize_,
]
# What they return holds leftovers until it is written to.
allocators: [empty, empty_like, empty_permuted, empty_strided, new_empty, new_empty_strided]
# These results of CUDA's operators may hold leftovers or padding: unused random state, and room for backward.
scratch_results:
  _scaled_dot_product_flash_attention: [6, 7]
  _scaled_dot_product_efficient_attention: [1, 2, 3]
  _scaled_dot_product_cudnn_attention: [6, 7]
  _flash_attention_forward: [2, 3]
  _efficient_attention_forward: [1, 2, 3]
  cudnn_batch_norm: [3]
  _batch_norm_with_update: [3]
  _cudnn_rnn: [3]
# They do not read their first argument, which may hold leftovers.
overwriters: [
  bernoulli_, copy_, exponential_, fill_, normal_, random_, uniform_, zero_, _foreach_copy_, _foreach_zero_,
  full_like, ones_like, rand_like, randint_like, randn_like, zeros_like, new_full, new_ones, new_zeros,
]
# They jump by design, so `trace.stability` passes over them.
stepwise: [
  ceil, floor, floor_divide, fmod, frac, heaviside, histc, remainder, round, sgn, sign, trunc, __floordiv__, __rfloordiv__,
  __mod__, __rmod__,
]

# Under a dispatch mode torch computes these, or their backward, by other formulas. At `level: aten` each is one record.
opaque: [cond, cumprod, eigvals, eigvalsh, matrix_norm, matrix_rank, norm, nuclear_norm, prod, svdvals]

# Calls made by the code of these modules are plumbing, whose buffers may be in flight. They are never recorded.
hidden_callers: [
  monitor.collectives, monitor.kernels, monitor.loop, monitor.msprobe, monitor.probes, monitor.recording,
  torch._dynamo, torch._functorch, torch._inductor, torch._subclasses, torch.distributed.fsdp, torch.fx, torch.nn.parallel,
]
# Operators of `torch.ops` need no listing, except that those of these namespaces are left out.
hidden_namespaces: [fsdp, prim, profiler, trainermon]
# What these operators write is not valid until it has been waited for.
communicating_namespaces: [c10d, c10d_functional, _c10d_functional, _c10d_functional_autograd, _dtensor]
