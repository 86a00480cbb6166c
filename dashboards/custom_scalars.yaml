# TensorBoard's Custom Scalars tab: category, then chart, then regexes over tags.
# A per-layer chart is left out when the run does not write its statistic.
Training:
  Loss: ['^overview/(.*_)?loss$']
  Gradient norm, before and after clipping: ['^overview/grad_norm(_applied)?$']
  Learning rates: ['^overview/lr(/.*)?$']
  Update size relative to the weights: ['^overview/update_ratio$']
Time:
  Seconds in a step: ['^overview/(step|data_wait|forward|backward|optimizer)_seconds$']
  Monitor overhead: ['^overview/monitor_overhead$']
# A parenthesis in a tag, as in `(root)`, costs TensorBoard's whole chart its tooltip.
Layers:
  Gradient norms: ['^grad\.norm/[^()]*$']
  Largest activations: ['^activation\.max/[^()]*$']
  Activation gradient norms: ['^activation_grad\.norm/[^()]*$']
  Update norms: ['^update\.norm/[^()]*$']
System:
  Memory in bytes: ['^system/(workers_)?rss_bytes$']
  Tensor memory in bytes: ['^system/(weights|gradients|optimizer_state|activations|communication_buffers)_bytes$']
  GPU memory in bytes: ['^system/device_(peak_|reserved_)?bytes$']
  GPU utilisation in percent: ['^system/device_utilization_percent$']
  GPU throttling: ['^system/device_(throttled|power_capped)$']
  CPU in percent of a core: ['^system/(workers_)?cpu_percent$']
