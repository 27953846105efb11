format: 1
folder: ..
plugin: generic
options:
  output: verified.onnx
  dynamic:
  - 2=height,4..32,multiple=2
  weights: best.pt
  report: verified.json
  model: net.py:Net
  arg:
  - classes=5
  input:
  - images:1x3x8x8:0..1
