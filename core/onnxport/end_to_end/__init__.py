"""`--end-to-end`: writes a file's steps as nodes around its network, and checks the whole."""
