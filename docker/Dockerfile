# From the checkout:
#   docker build -f docker/Dockerfile --target cpu -t conclave:0.1.0-cpu .
#   docker build -f docker/Dockerfile --target cuda -t conclave:0.1.0-cuda .

FROM python:3.14.8-slim-bookworm AS build
COPY . /source
RUN bash /source/docker/install.sh /opt/conclave anndata,cloud,dask,imaging

# The CUDA libraries come as wheels, and the container's runtime brings the driver. GPU=cu12 adds RAPIDS.
FROM build AS build-cuda
ARG GPU=cupy12
RUN /opt/conclave/bin/pip install --no-cache-dir --constraint /source/docker/constraints.txt "conclave-gpu[${GPU}]"

FROM python:3.14.8-slim-bookworm AS base
# Nextflow needs ps. Debian keeps only a package's newest version, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends procps \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home conclave
ENV PATH=/opt/conclave/bin:$PATH
USER 1000
WORKDIR /data
# No entry point, since workflow engines start a shell of their own.
CMD ["conclave", "--help"]

FROM base AS cuda
COPY --from=build-cuda /opt/conclave /opt/conclave
# CuPy fails on import if it cannot make its cache folder, even unused, so it is given one that exists.
ENV CUPY_CACHE_IN_MEMORY=1 CUPY_CACHE_DIR=/opt/conclave NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS cpu
COPY --from=build /opt/conclave /opt/conclave
