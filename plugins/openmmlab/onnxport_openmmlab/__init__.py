"""Code that the MMAction2 and MMOCR plugins share. Each imports it as its own `_openmmlab`."""
