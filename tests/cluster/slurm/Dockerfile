# A Slurm cluster of two nodes in one ordinary container.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
USER root
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends slurm-wlm munge \
    && rm -rf /var/lib/apt/lists/*
COPY slurm.conf /etc/slurm/
COPY with-slurm.sh /usr/local/bin/
ENTRYPOINT ["sh", "/usr/local/bin/with-slurm.sh"]
