format: 1
plugin: generic
options:
  output: targeted.onnx
  weights: best.pt
  target_runtimes:
  - tensorrt
  model: net.py:Net
  input:
  - images:1x3x8x8:0..1
