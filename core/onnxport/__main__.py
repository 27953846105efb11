from onnxport.cli.main import main

main()
