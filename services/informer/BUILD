service("informer", test_dependencies=["deploy:components"])
