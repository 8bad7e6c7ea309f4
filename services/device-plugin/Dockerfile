# Built by `make images`, on the image of build-support/common.Dockerfile.
ARG BASE=docker.io/library/python:3.11-slim-bookworm
ARG COMMON=localhost/bayplan-common
ARG ARCH=amd64
ARG BUILD_ARCH=amd64

FROM --platform=linux/${BUILD_ARCH} ${BASE} AS compiled
COPY compile.py /
COPY packages /layer/opt/bayplan/lib/python3.11/site-packages
RUN ["python3.11", "/compile.py"]

FROM --platform=linux/${ARCH} ${COMMON}
COPY --from=compiled /layer /
ENTRYPOINT ["/opt/bayplan/bin/python", "-m", "bayplan.common.launch", "device-plugin"]
