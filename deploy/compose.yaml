# A team's stack: see docs/reference/team.md. Every server listens on the host's loopback.
name: capsight

x-service: &service
  network_mode: host
  restart: unless-stopped

x-ours: &ours
  <<: *service
  build: {context: .., dockerfile: deploy/Dockerfile}

x-storage: &storage
  AWS_ACCESS_KEY_ID: team-storage
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set S3_SECRET}
  AWS_ENDPOINT_URL: http://127.0.0.1:8333
  AWS_DEFAULT_REGION: us-east-1

x-patience: &patience
  interval: 5s
  start_period: 2m

services:
  postgres:
    <<: *service
    image: postgres:17
    command: [postgres, -h, 127.0.0.1]
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?set DATABASE_PASSWORD, of letters and digits}
      # Else it would trust everyone on the host.
      POSTGRES_INITDB_ARGS: --auth-host=scram-sha-256
    configs: [{source: databases, target: /docker-entrypoint-initdb.d/prefect.sql}]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {<<: *patience, test: [CMD, pg_isready, -h, 127.0.0.1, -U, mlflow]}

  s3:
    <<: *service
    image: chrislusf/seaweedfs:4.18
    entrypoint: [weed]
    command:
      [server, -s3, -dir=/data, -ip=127.0.0.1, -s3.port.iceberg=0, -volume.max=0,
       -master.volumeSizeLimitMB=1024, -master.telemetry=false]
    environment: *storage
    volumes: ["s3:/data"]

  bucket:
    <<: *ours
    restart: on-failure
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "capsight" not in [own["Name"] for own in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="capsight")
    environment: {<<: *storage, AWS_MAX_ATTEMPTS: "10"}
    depends_on: [s3]

  mlflow:
    <<: *ours
    command:
      [mlflow, server, --host, 127.0.0.1, --port, "5000", --workers, "2",
       --artifacts-destination, "s3://capsight/mlflow"]
    environment:
      <<: *storage
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mlflow:${DATABASE_PASSWORD}@127.0.0.1/mlflow
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  prefect:
    <<: *ours
    # Not `prefect server start`, which any web page in a browser on this host could call.
    command: [python, -m, capsight.workspace.servers.prefect_server, "4200"]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://mlflow:${DATABASE_PASSWORD}@127.0.0.1/prefect
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
    depends_on:
      postgres: {condition: service_healthy}

  worker:
    <<: *ours
    command: [prefect, worker, start, --pool, cluster, --type, process, --limit, "1"]
    environment:
      <<: *storage
      MLFLOW_TRACKING_URI: http://127.0.0.1:5000
      PREFECT_API_URL: http://127.0.0.1:4200/api
    init: true
    shm_size: 4gb  # The loaders' batches pass through shared memory.
    volumes: ["cache:/home/capsight/.cache"]
    depends_on:
      mlflow: {condition: service_healthy}
      prefect: {condition: service_healthy}

  # `docker compose --profile search up`, once there is a champion.
  search:
    <<: *ours
    profiles: [search]
    command:
      [capsight, serve, "${SEARCH_MODEL:-models:/capsight@champion}", --source, /photos,
       --index, /home/capsight/.cache/index, --corrections, /home/capsight/.cache/corrections.csv]
    environment:
      MLFLOW_TRACKING_URI: http://127.0.0.1:5000
      CAPSIGHT_API_KEY: ${CAPSIGHT_API_KEY:-}
    init: true
    volumes: ["cache:/home/capsight/.cache", "${PHOTOS:-./photos}:/photos:ro"]
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
    depends_on:
      mlflow: {condition: service_healthy}

configs:
  databases:
    content: CREATE DATABASE prefect;

volumes: {postgres: {}, s3: {}, cache: {}}
