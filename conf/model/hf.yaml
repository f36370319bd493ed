# The linear layers of a Hugging Face model: model=hf model.path=OWNER/NAME, or a folder, or a config.json.
name: null # the file's, or its folder's
format: hf
path: null
