# Built by `make images`. BASE needs Python 3.11, a shell, libstdc++, and glibc 2.28 or later.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS unpacked
COPY bayplan-informer.pex /service.pex
RUN PEX_TOOLS=1 python3.11 /service.pex venv --compile --rm all /opt/bayplan

FROM ${BASE}
COPY --from=unpacked /opt/bayplan /opt/bayplan
# Besides testing the image, this leaves the standard library's bytecode, which a pod cannot write.
RUN /opt/bayplan/bin/python -m bayplan.informer --version
ENTRYPOINT ["/opt/bayplan/bin/python", "-m", "bayplan.informer"]
USER 65532:65532
