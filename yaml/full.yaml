# The default, and also each module's inputs, and histograms.
activations: true
inputs: true
gradients: true
weights: true
optimizer: true
system: true
collectives: true
histograms: true
