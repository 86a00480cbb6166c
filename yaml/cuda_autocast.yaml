# The operators that autocast runs in float32 on CUDA, and leaves alone on a CPU. Memory estimates follow this list.
float32:
  [acos, asin, cosh, cosine_similarity, cumprod, cumsum, dist, erfinv, exp, expm1, group_norm, layer_norm, log, log10,
   log1p, log2, log_softmax, logsumexp, native_layer_norm, norm, linalg_vector_norm, pdist, pow, reciprocal, renorm,
   rsqrt, sinh, softmax, softplus, sum, tan, upsample_bicubic2d, upsample_bilinear2d, upsample_linear1d,
   upsample_nearest1d, upsample_nearest2d, upsample_nearest3d, upsample_trilinear3d, rms_norm]
