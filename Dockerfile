# Any image with Python 3.11 or later and its venv module.
ARG BASE=python:3.11-slim-bookworm

# Empty, unless `--build-context wheels=FOLDER` replaces it. The build then uses no index.
FROM scratch AS wheels

FROM ${BASE} AS build
# A CUDA build is named like cu130.
ARG TORCH_BACKEND=cpu
ARG UV_VERSION=0.14.0
ENV PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 VIRTUAL_ENV=/opt/policy-broker
WORKDIR /source
RUN python3 -m venv /tools && python3 -m venv --without-pip "$VIRTUAL_ENV"

COPY pyproject.toml constraints.txt ./
RUN --mount=type=bind,from=wheels,target=/wheels \
    offline=$(if ls /wheels/*.whl >/dev/null 2>&1; then echo --no-index --find-links /wheels; fi) && \
    /tools/bin/pip install $offline --constraint constraints.txt "uv==$UV_VERSION" hatchling && \
    /tools/bin/uv pip install ${offline:---torch-backend $TORCH_BACKEND} \
        --constraints constraints.txt --requirements pyproject.toml

COPY README.md ./
COPY clients/python clients/python
COPY service service
RUN /tools/bin/hatchling build --target wheel && /tools/bin/uv pip install --no-index --no-deps dist/*.whl

FROM ${BASE}
COPY --from=build /opt/policy-broker /opt/policy-broker
# A published port cannot reach a container's loopback. On this address the broker insists on a token or on
# --allow-unauthenticated.
ENV PATH=/opt/policy-broker/bin:$PATH POLICY_BROKER_HOST=0.0.0.0 PYTHONDONTWRITEBYTECODE=1
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 5004 9504
HEALTHCHECK --interval=5s --timeout=5s --start-period=120s CMD ["python", "-c", "\
import http.client, os, sys; \
broker = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('POLICY_BROKER_METRICS_PORT') or 9504)); \
broker.request('GET', '/readyz'); \
sys.exit(broker.getresponse().status != 200)"]
ENTRYPOINT ["policy-broker"]
CMD ["serve"]
