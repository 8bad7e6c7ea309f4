component(test_dependencies=["//:examples", "deploy:bases"])
