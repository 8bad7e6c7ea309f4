version: v2
lint:
  use: [STANDARD]
  # Other projects chose these names.
  ignore: [bayplan/wire]
