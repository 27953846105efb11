from onnxport.cli.process import console

console()
