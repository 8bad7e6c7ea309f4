# What the five images share: BASE, and one layer with the dependencies that they all have.
# BASE needs Python 3.11, a shell, libstdc++, and glibc 2.28 or later.
ARG BASE=docker.io/library/python:3.11-slim-bookworm
# Each stage names its platform: buildah 1.28 leaves $BUILDPLATFORM empty in FROM, and carries one
# stage's platform over to the next.
ARG ARCH=amd64
ARG BUILD_ARCH=amd64

# Bytecode is the same on every architecture, so nothing has to run under emulation.
FROM --platform=linux/${BUILD_ARCH} ${BASE} AS compiled
COPY compile.py /
COPY packages /layer/opt/bayplan/lib/python3.11/site-packages
RUN ["python3.11", "/compile.py", "--with-python"]

FROM --platform=linux/${ARCH} ${BASE}
COPY --from=compiled /layer /
# Tracebacks keep their lines and lose their columns, which take most of a MiB.
ENV PYTHONNODEBUGRANGES=1
# gRPC's threads would otherwise each keep free memory of their own.
ENV MALLOC_ARENA_MAX=1
