# Built by `make images`, on the image of build-support/common.Dockerfile.
ARG BASE=docker.io/library/python:3.11-slim-bookworm
ARG COMMON=localhost/bayplan-common

FROM --platform=${BUILDPLATFORM} ${BASE} AS compiled
COPY compile.py /
COPY packages /layer/opt/bayplan/lib/python3.11/site-packages
RUN ["python3.11", "/compile.py"]

FROM ${COMMON}
COPY --from=compiled /layer /
ENTRYPOINT ["/opt/bayplan/bin/python", "-m", "bayplan.common.launch", "podresources"]
