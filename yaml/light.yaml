# Gradients, the overview and system figures only.
activations: false
inputs: false
gradients: true
weights: false
optimizer: false
system: true
collectives: false
features: false
histograms: false
