# Adds the context, a folder of installed Python packages, to a service's image.
ARG IMAGE
FROM ${IMAGE}
COPY . /opt/bayplan/lib/python3.11/site-packages/
