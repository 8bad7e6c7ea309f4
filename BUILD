python_requirements(
    name="pins",
    module_mapping={
        "common-expression-language": ["cel"],
        "grpcio-health-checking": ["grpc_health"],
        "grpcio-reflection": ["grpc_reflection"],
        "grpcio-tools": ["grpc_tools"],
        "lightkube-models": ["lightkube.models", "lightkube.resources"],
        "nvidia-ml-py": ["pynvml"],
        "opentelemetry-api": ["opentelemetry"],
        "opentelemetry-exporter-otlp-proto-grpc": ["opentelemetry.exporter.otlp.proto.grpc"],
        "opentelemetry-proto": ["opentelemetry.proto"],
        "opentelemetry-sdk": ["opentelemetry.sdk"],
        "py-rattler": ["rattler"],
    },
)

python_test_utils(name="conftest", sources=["conftest.py"])

python_sources(name="benchmarks", sources=["benchmarks/**/*.py"])

python_sources(name="example-sources", sources=["examples/**/*.py"])

files(name="examples", sources=["examples/**/*"])

files(name="docs", sources=["README.md", "docs/**/*"])
