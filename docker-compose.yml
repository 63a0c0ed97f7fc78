# docs/operations.md shows how to use this file.
name: tokenmill

x-environment: &environment
  TOKENMILL_DATABASE_URL: postgresql://tokenmill:${POSTGRES_PASSWORD:?copy .env.example to .env and fill it in}@postgres/tokenmill
  TOKENMILL_REDIS_URL: redis://:${REDIS_PASSWORD:?copy .env.example to .env and fill it in}@redis:6379/0

x-service: &service
  build: .
  init: true
  restart: unless-stopped
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *service
  environment:
    <<: *environment
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - cache:/cache
  stop_grace_period: 35s

services:
  redis:
    image: redis:8
    command: [redis-server, --save, "", --maxmemory-policy, noeviction, --requirepass, "${REDIS_PASSWORD:?}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    ports:
      - 127.0.0.1:${REDIS_PORT:-6379}:6379
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
      retries: 30
    restart: unless-stopped

  postgres:
    image: postgres:18
    command: [postgres, --max_connections=200, --max_wal_size=4GB, --jit=off]
    environment:
      POSTGRES_USER: tokenmill
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    healthcheck:
      # Over TCP, because the server that sets up a new volume listens only on its socket.
      test: pg_isready -h 127.0.0.1 -U tokenmill
      interval: 2s
      retries: 30
    shm_size: 1gb
    restart: unless-stopped

  migrate:
    build: .
    command: [fleet, migrate]
    environment: *environment
    depends_on:
      postgres:
        condition: service_healthy

  flower:
    <<: *service
    command: [fleet, flower, --address, 0.0.0.0, --port, "5555"]
    environment:
      <<: *environment
      TOKENMILL_FLOWER_PASSWORD: ${FLOWER_PASSWORD:?copy .env.example to .env and fill it in}
    ports:
      - 127.0.0.1:${FLOWER_PORT:-5555}:5555

  # Every replica sees all GPUs, and takes the first whose lock in the cache volume is free.
  worker:
    <<: *worker
    command: [worker, start, --model, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  worker-cpu:
    <<: *worker
    command: [worker, start, --device, cpu, --model, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    profiles: [cpu]

volumes:
  cache:
  postgres:
