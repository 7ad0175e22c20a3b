# A head and two workers:
#   export META_BACKEND_API_KEY=$(openssl rand -hex 32) RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up --build
name: meta-backend

x-node: &node
  image: meta-backend:cpu
  pull_policy: never
  init: true
  restart: unless-stopped
  shm_size: 2gb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["models:/models", "./service.toml:/etc/meta-backend/service.toml:ro"]
  # The ports of Ray and of the collectives are open to this network, which has no route out.
  networks: [cluster]
  environment: &environment
    HF_HUB_OFFLINE: "1"
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a random secret, for the nodes to know each other by}
  entrypoint: [sh, -ec]
  depends_on:
    fetch: {condition: service_completed_successfully}

services:
  fetch:
    image: meta-backend:cpu
    build: {context: .., dockerfile: docker/Dockerfile.cpu}
    volumes: ["models:/models", "./service.toml:/etc/meta-backend/service.toml:ro"]
    environment: [HF_TOKEN]
    command: [fetch, --config, /etc/meta-backend/service.toml]
    healthcheck: {disable: true}

  head:
    <<: *node
    networks:
      cluster: {aliases: [ray-head]}
      default: {}
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 60s
    environment:
      <<: *environment
      META_BACKEND_API_KEY: ${META_BACKEND_API_KEY:?set it to a random secret, for callers to send}
    # With no CPUs of its own, the head leaves the models to the workers.
    command:
      - |
        address=$$(python -c 'import socket; print(socket.gethostbyname("ray-head"))')
        ray start --head --node-ip-address=$$address --port=6379 --num-cpus=0 --include-dashboard=false --object-store-memory=1000000000
        exec meta-backend serve --config /etc/meta-backend/service.toml --address $$address:6379 --host 0.0.0.0

  worker:
    <<: *node
    deploy: {replicas: 2}
    command:
      - exec ray start --block --address=ray-head:6379 --node-ip-address=$$(hostname -i) --object-store-memory=1000000000
    healthcheck:
      test: [CMD, ray, health-check, --address, "ray-head:6379"]
      interval: 30s
      start_period: 2m

networks:
  cluster: {internal: true}

volumes:
  models: {}
