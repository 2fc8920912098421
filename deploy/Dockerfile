# A worker. Build it from the repository's root: docker build -f deploy/Dockerfile -t capsight .
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends git openssh-client \
    && rm -rf /var/lib/apt/lists/*

COPY . /usr/src/capsight
RUN pip install --no-cache-dir --constraint /usr/src/capsight/requirements.lock \
        "/usr/src/capsight[team,ray,onnx]" \
    && useradd --create-home capsight \
    && install --directory --owner capsight /home/capsight/.cache

USER capsight
WORKDIR /home/capsight
ENV PREFECT_SERVER_UI_STATIC_DIRECTORY=/home/capsight/.prefect/ui \
    MLFLOW_DISABLE_TELEMETRY=true \
    DVC_NO_ANALYTICS=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    DO_NOT_TRACK=true
CMD ["prefect", "worker", "start", "--pool", "cluster", "--type", "process"]
