# The service for a lab. docs/operations.md says how to make its secrets, and how to run it.
name: dimprobe

x-app: &app
  image: dimprobe:cpu
  pull_policy: never
  init: true
  restart: unless-stopped

x-environment: &environment
  DIMPROBE_TOKEN: ${DIMPROBE_TOKEN:?put a random DIMPROBE_TOKEN in .env}
  DIMPROBE_DATABASE_URL: &database postgresql://dimprobe:${POSTGRES_PASSWORD:?put a random POSTGRES_PASSWORD in .env}@postgres:5432/dimprobe
  DIMPROBE_BROKER_URL: redis://:${REDIS_PASSWORD:?put a random REDIS_PASSWORD in .env}@redis:6379/0

x-mlflow-login: &mlflow-login
  MLFLOW_TRACKING_USERNAME: dimprobe
  MLFLOW_TRACKING_PASSWORD: ${DIMPROBE_MLFLOW_PASSWORD:?put a random DIMPROBE_MLFLOW_PASSWORD in .env}

x-health: &health
  interval: 15s
  timeout: 15s
  retries: 4
  start_period: 2m

x-after-stores: &after-stores
  migrate: { condition: service_completed_successfully }
  redis: { condition: service_healthy }

# A worker has no volume in common with the API: files pass over HTTP, as they do between machines.
x-worker: &worker
  <<: *app
  environment:
    <<: *environment
    DIMPROBE_URL: http://api:8000
    DIMPROBE_CACHE_LIMIT_GB: ${DIMPROBE_CACHE_LIMIT_GB:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: [cache:/cache]
  depends_on: *after-stores
  stop_grace_period: 30s
  healthcheck:
    <<: *health
    test: [CMD, python, -m, service.launch.health, worker]

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: dimprobe
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put a random POSTGRES_PASSWORD in .env}
    configs:
      - { source: mlflow-database, target: /docker-entrypoint-initdb.d/mlflow.sql }
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      <<: *health
      interval: 5s
      # Over TCP, since the image's first start runs a passing server on its socket.
      test: [CMD, pg_isready, --host, postgres, --port, "5432", --username, dimprobe]

  redis:
    image: redis:7.4
    restart: unless-stopped
    command: [redis-server, --port, "6379", --dir, /data, --appendonly, "yes", --requirepass, "${REDIS_PASSWORD:?put a random REDIS_PASSWORD in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?put a random REDIS_PASSWORD in .env}
    volumes: [redis:/data]
    healthcheck:
      <<: *health
      interval: 5s
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  migrate:
    <<: *app
    # Only this service builds the CPU image, since two builds of one tag at once collide.
    build: { context: ., args: { TORCH_INDEX: "${TORCH_INDEX_CPU:-}" } }
    restart: "no"
    command: [dimprobe, migrate]
    environment:
      DIMPROBE_DATABASE_URL: *database
    depends_on:
      postgres: { condition: service_healthy }

  mlflow:
    <<: *app
    command: [python, -m, service.launch.mlflow_server, --host, 0.0.0.0, --port, "5000", --workers, "1", --artifacts-destination, /data/artifacts]
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://dimprobe:${POSTGRES_PASSWORD:?put a random POSTGRES_PASSWORD in .env}@postgres:5432/mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:*,127.0.0.1:*${MLFLOW_HOST:+,${MLFLOW_HOST}}
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: ${DIMPROBE_MLFLOW_URL:-}
      DIMPROBE_MLFLOW_PASSWORD: ${DIMPROBE_MLFLOW_PASSWORD:?put a random DIMPROBE_MLFLOW_PASSWORD in .env}
      <<: *mlflow-login
    ports: ["127.0.0.1:${MLFLOW_PORT:-5001}:5000"]
    volumes: [mlflow:/data]
    depends_on:
      migrate: { condition: service_completed_successfully }
    healthcheck:
      <<: *health
      test: [CMD, python, -m, service.launch.health, "http://127.0.0.1:5000/health"]

  api:
    <<: *app
    command: [dimprobe, api, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: [*environment, *mlflow-login]
      MLFLOW_TRACKING_URI: http://mlflow:5000
      DIMPROBE_MLFLOW_URL: ${DIMPROBE_MLFLOW_URL:-http://127.0.0.1:${MLFLOW_PORT:-5001}}
      DIMPROBE_ALLOWED_MODELS: ${DIMPROBE_ALLOWED_MODELS:-}
      DIMPROBE_MAX_QUEUED: ${DIMPROBE_MAX_QUEUED:-}
      DIMPROBE_MAX_UPLOAD_MB: ${DIMPROBE_MAX_UPLOAD_MB:-}
      DIMPROBE_MAX_UNPACKED_MB: ${DIMPROBE_MAX_UNPACKED_MB:-}
      DIMPROBE_MAX_INSPECT_MB: ${DIMPROBE_MAX_INSPECT_MB:-}
      DIMPROBE_TIME_LIMIT: ${DIMPROBE_TIME_LIMIT:-}
    ports: ["127.0.0.1:${API_PORT:-8000}:8000"]
    volumes: [api:/data]
    depends_on: *after-stores
    stop_grace_period: 15s
    healthcheck:
      <<: *health
      test: [CMD, python, -m, service.launch.health, "http://127.0.0.1:8000/healthz"]

  worker:
    <<: *worker
    command: [dimprobe, worker, --queue, cpu]

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    image: dimprobe:cuda
    build: { context: ., args: { VARIANT: cuda, TORCH_INDEX: "${TORCH_INDEX_CUDA:-}" } }
    command: [dimprobe, worker, --queue, gpu]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu] }

configs:
  mlflow-database:
    content: CREATE DATABASE mlflow;

volumes:
  api:
  cache:
  mlflow:
  postgres:
  redis:
