"""The rules of the training loop, one to a file. Each `LoopRule` here is found by itself."""
