# Differences that upstream calls intended, or that ONNX leaves open. A finding that matches one is
# graded `unspecified`.

- backend: tvm
  grade: unspecified
  link: https://github.com/apache/tvm/pull/19847
  note: >-
    Relu of NaN is 0, and so are the activations that are built from it. ONNX is silent, and TVM
    took its guard against NaN out on purpose.
  signature: wrong result from Relu (no optimisation, infinities or NaN)
  causes:
  - {symptom: wrong result, operators: [Relu], needs: [NaN, infinities or NaN]}

- backend: openvino
  grade: unspecified
  link: https://onnx.ai/onnx/operators/onnx__Max.html
  note: A maximum or minimum may drop a NaN, and so may Relu. ONNX is silent.
  causes: &dropped_nan
  - {symptom: wrong result, operators: [Relu], needs: [NaN, infinities or NaN]}
  - {symptom: wrong result, operators: [Max], needs: [NaN, infinities or NaN]}
  - {symptom: wrong result, operators: [Min], needs: [NaN, infinities or NaN]}
  - {symptom: wrong result, operators: [HardSigmoid], needs: [NaN, infinities or NaN]}

- backend: opencv
  grade: unspecified
  link: https://onnx.ai/onnx/operators/onnx__Max.html
  note: A maximum or minimum may drop a NaN, and so may Relu. ONNX is silent.
  causes: *dropped_nan

- backend: iree
  grade: unspecified
  link: https://onnx.ai/onnx/operators/onnx__Max.html
  note: A maximum or minimum may drop a NaN, and so may Relu. ONNX is silent.
  causes: *dropped_nan

- backend: onnxruntime
  grade: unspecified
  link: https://github.com/microsoft/onnxruntime/issues/14642
  note: >-
    Without VNNI, x86 kernels multiply uint8 by int8 with an instruction that saturates each pair
    of products at 16 bits.
  signature: wrong result from MatMulInteger (no optimisation) with int8, uint8
  causes:
  - {symptom: wrong result, operators: [MatMulInteger], needs: [int8, uint8]}
  - {symptom: wrong result, operators: [ConvInteger], needs: [int8, uint8]}
  - {symptom: wrong result, operators: [QLinearMatMul], needs: [int8, uint8]}
  - {symptom: wrong result, operators: [QLinearConv], needs: [int8, uint8]}
