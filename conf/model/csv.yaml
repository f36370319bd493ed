# A list with the columns N and K, and optionally name, M and count: model=csv model.path=shapes.csv
name: null # the file's
format: csv
path: null
