# The linear layers of a Hugging Face model: model=hf model.path=config.json, or its folder.
name: null # the file's, or its folder's
format: hf
path: null
