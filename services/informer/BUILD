service("informer")
