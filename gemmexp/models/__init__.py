"""Where shapes and tensors come from: catalogs, config.json, CSV and checkpoints."""
