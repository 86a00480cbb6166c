"""Peak memory before launching: the user's own step, run on fake tensors.

`tracer` records when each tensor's memory is taken and given back, as a `timeline`. Plans and hooks change the model
before that, or the timeline after it.
"""
