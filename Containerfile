# docs/deploy.md explains the arguments. A base needs apt, and Python 3.11 or newer.
ARG BASE=docker.io/library/debian:bookworm-slim
ARG BUILD_BASE=$BASE

FROM $BUILD_BASE AS build
ARG GPU=
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv g++ make cmake \
    $([ "$GPU" != vulkan ] || echo glslc libvulkan-dev spirv-headers)
WORKDIR /opt/hearthd
COPY . .
ARG VOICE=0
ARG OCR=0
# It has no cache mount, because Debian 12's buildah empties the layer when it cleans one up.
RUN PIP_NO_CACHE_DIR=1 python3 -m scripts.image && python3 -m compileall -q hearthd

FROM $BASE
ARG GPU=
ARG VOICE=0
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates openssl python3 libgomp1 tzdata \
    $([ "$GPU" != vulkan ] || echo libvulkan1 mesa-vulkan-drivers) \
    $([ "${VOICE:-0}" = 0 ] || echo ffmpeg espeak-ng) \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
 && useradd --non-unique --uid 1000 --home-dir /data --create-home hearthd \
 && printf '#!/bin/sh\nexec /opt/hearthd/.venv/bin/python /opt/hearthd/app.py "$@"\n' > /usr/local/bin/hearthd \
 && chmod +x /usr/local/bin/hearthd
COPY --from=build /opt/hearthd /opt/hearthd
ENV HOME=/data HEARTHD_STATE_DIR=/data/state XDG_CACHE_HOME=/data/cache INVOKED_AS="docker exec hearthd hearthd"
USER 1000
WORKDIR /data
VOLUME /data
EXPOSE 8080
# The first start downloads a model.
HEALTHCHECK --start-period=1h CMD ["python3", "/opt/hearthd/scripts/health.py"]
ENTRYPOINT ["hearthd"]
