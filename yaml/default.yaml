# Every layer at every step. Copy this file to start a config of your own.
activations: true
inputs: false
gradients: true
weights: true
optimizer: true
system: true
collectives: true
features: false
histograms: false
