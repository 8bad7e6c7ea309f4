service("orm")
