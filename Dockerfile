# The image of a pool node. It has the `towline` command, and no PyTorch. docs/install.md shows how
# to run it.
#
#   WHEEL_PYTHON=3.11 ./dev wheel && docker build --tag towline .
FROM debian:12-slim

# ibverbs-providers has the drivers for RDMA cards.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates ibverbs-providers python3-venv \
    && rm -rf /var/lib/apt/lists/*

# huggingface_hub lets the node serve a model by its hub id.
COPY dist/towline-*-cp311-*.whl /tmp/
RUN python3 -m venv /opt/towline \
    && /opt/towline/bin/pip install --no-cache-dir huggingface_hub \
    && /opt/towline/bin/pip install --no-cache-dir --no-deps /tmp/towline-*.whl \
    && rm /tmp/towline-*.whl

RUN useradd --uid 7700 --home-dir /data --no-create-home towline \
    && install --directory --owner towline /data
USER 7700
ENV PATH=/opt/towline/bin:/usr/local/bin:/usr/bin:/bin
ENV TOWLINE_TOKEN_FILE=/run/secrets/towline-token
VOLUME /data
EXPOSE 7700

# Arguments of `docker run`, such as --join, are added to these.
ENTRYPOINT ["towline", "serve", "--listen", "0.0.0.0:7700", "--data-dir", "/data/towline"]
