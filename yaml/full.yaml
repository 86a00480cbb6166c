# The default, and also each module's inputs, running statistics, features and histograms.
activations: true
inputs: true
gradients: true
weights: {running: true}
optimizer: true
system: true
collectives: true
features: true
histograms: true
