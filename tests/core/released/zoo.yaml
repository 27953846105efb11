format: 1
preload: [net]
defaults:
  plugin: generic
  options: {model: "net.py:Net", weights: best.pt, input: "images:1x3x8x8"}
models:
  - name: plain
  - each: "*.pt"
    name: "{stem}-static"
    options: {weights: "{path}", static: true}
  - recipe: recipes/*.yaml
  - name: broken
    options: {arg: {classes: 7}}
