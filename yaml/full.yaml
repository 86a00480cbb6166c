# The default, and also each module's inputs, features and histograms.
activations: true
inputs: true
gradients: true
weights: true
optimizer: true
system: true
collectives: true
features: true
histograms: true
