# Float32 image networks, for which most fusions are written: neuri fuzz --config-name convnets
defaults: [neuri, _self_]

mgen:
  max_nodes: 12
  rank_choices: [4]
  dtype_choices: [f32]
  include: [Conv, BatchNormalization, Relu, LeakyRelu, Sigmoid, HardSigmoid, Clip, Add, Mul,
            MaxPool, AveragePool, GlobalAveragePool, Pad, Resize, Concat, Transpose]
fuzz:
  time: 10m
