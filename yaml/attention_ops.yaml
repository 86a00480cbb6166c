# The operators that `features.attention` intercepts in torch's dispatcher. `scaled_dot_product_attention` and
# `nn.MultiheadAttention` end in one of them, and so does an attention that is written out with a softmax.
# An operator that the installed torch lacks is passed over.

fused:
  - aten::_scaled_dot_product_flash_attention_for_cpu
  - aten::_scaled_dot_product_flash_attention
  - aten::_scaled_dot_product_efficient_attention
  - aten::_scaled_dot_product_cudnn_attention
softmax:
  - aten::_softmax
# Some models subtract each row's largest logit themselves, before the softmax.
maximum:
  - aten::amax
  - aten::max.dim
