# A quick check that ONNX Runtime can be fuzzed: neuri fuzz --config-name smoke
defaults: [neuri, _self_]

backend:
  type: onnxruntime
fuzz:
  time: 10s
