component(test_dependencies=["deploy:bases", "libs/hardware/src"])
