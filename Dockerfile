# One file for CPU and CUDA: torch's CUDA wheels bring their own libraries, so only the index differs.
# Any base with Python 3.10+, pip and setpriv will do. If it has torch, that torch is kept.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG PIP_NO_CACHE_DIR=1
ARG PIP_DISABLE_PIP_VERSION_CHECK=1
ARG PIP_ROOT_USER_ACTION=ignore
ARG PIP_BREAK_SYSTEM_PACKAGES=1
USER root
WORKDIR /opt/distributed-harness

COPY constraints.txt ./
RUN python3 -m pip show --quiet torch 2>/dev/null \
    || python3 -m pip install --index-url "${TORCH_INDEX}" "$(grep '^torch==' constraints.txt)"

# The dependencies, through an editable install of an empty package, so that a change to the code needs no pip.
# The base's torch is what the image is there to test: it is pinned, and numpy stays as that torch found it.
COPY pyproject.toml LICENSE ./
RUN mkdir harness && touch harness/__init__.py README.md \
    && { grep -Ev '^(torch|numpy)==' constraints.txt; python3 -m pip list --format freeze | grep '^torch=='; } > pins.txt \
    && python3 -m pip install --constraint pins.txt --editable .

COPY docker/entrypoint.sh /usr/local/bin/harness-entrypoint
COPY harness harness
RUN python3 -m compileall -q harness && chmod -R a+rX . && chmod 755 /usr/local/bin/harness-entrypoint

WORKDIR /work
# The unusual group lets the entrypoint tell this default from `--user root`.
USER 0:65534
ENTRYPOINT ["harness-entrypoint"]
CMD ["--help"]
