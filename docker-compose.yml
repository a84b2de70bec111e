# Two or more GPUs, with weights sent over NCCL. Settings are in .env.example, and the manual is
# docs/deployment.md.
#
#   docker compose up
#   docker compose run --rm cli rollstream status config.toml

x-project: &project
  type: bind
  source: ${ROLLSTREAM_PROJECT:-./examples/project}
  target: /project
  bind: {create_host_path: false}

x-container: &container
  init: true
  restart: unless-stopped
  working_dir: /project
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

x-image: &image
  image: ${COMPOSE_PROJECT_NAME}-gpu
  pull_policy: never

x-role: &role
  <<: [*container, *image]
  volumes: [*project, "cache:/cache"]
  env_file: [{path: .env, required: false}]
  environment: &environment
    HF_TOKEN:
    REDIS_ADDRESS: redis:6379
    ROLLSTREAM_CONFIG: &config ${ROLLSTREAM_CONFIG:-config.toml}
    # The key of the run folder's digests must outlive the volumes.
    XDG_STATE_HOME: /project/.rollstream
  depends_on: &basics
    image: &started {condition: service_started}
    redis: {condition: service_healthy}
  # Longer than run.drain_timeout.
  stop_grace_period: 90s

# For the roles that start bubblewrap, the sandbox of the `code` reward and the `python` tool.
x-sandbox: &sandbox
  security_opt:
    - no-new-privileges:true
    - seccomp=deploy/seccomp.json
    # Docker's AppArmor profile forbids every mount, and Compose cannot load another.
    - apparmor=unconfined

x-gpus: &gpus
  # NCCL uses NVLink only between processes with the same host name and /dev/shm, and hands memory
  # over by process id or through a local socket. Sharing a network shares the host name.
  network_mode: service:pod
  pid: service:pod
  ipc: service:pod
  # NCCL inspects its peer's GPU, so both ends see them all. Each uses only those it is given.
  deploy: &devices
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  ulimits: {memlock: -1}

x-health: &health
  interval: 15s
  timeout: 15s
  retries: 4
  # As long as inference.start_timeout: the first start downloads the model.
  start_period: 20m

# Compose stops services in the reverse order of depends_on. Workers therefore drain while there
# are servers and scorers, and servers while there is a syncer.
services:
  # Builds the image of all roles, and starts no container.
  image:
    <<: *image
    build:
      context: .
      args:
        BASE_IMAGE: vllm/vllm-openai:v0.35.0
    scale: 0

  redis:
    <<: *container
    image: redis:7.4-bookworm
    entrypoint: [sh, /opt/rollstream/deploy/redis.sh]
    command: >-
      --bind 0.0.0.0 --port 6379 --dir /data --appendonly yes --save ""
      --maxmemory-policy noeviction --lua-time-limit 600000 --rdbcompression no
    environment:
      HOME: /data
      ROLLSTREAM_PUBLISHED_ADDRESS: 127.0.0.1:${REDIS_PORT:-6390}
    ports: ["127.0.0.1:${REDIS_PORT:-6390}:6379"]
    volumes: [*project, "redis:/data", "./deploy:/opt/rollstream/deploy:ro"]
    stop_grace_period: 60s
    healthcheck:
      <<: *health
      interval: 3s
      test: REDISCLI_AUTH=$$(cat .rollstream/redis-password) redis-cli -p 6379 ping | grep -q PONG

  # Only holds the namespaces and /dev/shm, so that the others can restart one at a time.
  pod:
    image: redis:7.4-bookworm
    entrypoint: [sleep, infinity]
    user: nobody
    init: true
    restart: unless-stopped
    security_opt: ["no-new-privileges:true"]
    ipc: shareable
    shm_size: ${SHM_SIZE:-80gb}

  learner:
    # Its evaluator plays episodes too.
    <<: [*sandbox, *role, *gpus]
    # It has the server's settings, so that both work out the same placement.
    command:
      - rollstream
      - learner
      - *config
      - --set=inference.engine=vllm
      - --set=inference.transport=nccl
      - --set=inference.host=0.0.0.0
      - --set=inference.gpus=[${INFERENCE_GPUS:-0}]
      - --set=learner.gpus=[${LEARNER_GPUS:-1}]
    depends_on: {<<: *basics, pod: *started}
    # It exits with 0 when the run is finished, and then stays down.
    restart: on-failure:10
    # Longer than learner.timeout, which is what it gets to end its step and write a checkpoint.
    stop_grace_period: 11m
    healthcheck:
      <<: *health
      test: [CMD, sh, /opt/rollstream/deploy/entrypoint.sh, health, learner, syncer]

  vllm:
    <<: [*role, *gpus]
    # Only the run's own services call it, so no port is published.
    command:
      - rollstream
      - serve
      - *config
      - --set=inference.engine=vllm
      - --set=inference.transport=nccl
      - --set=inference.host=0.0.0.0
      - --set=inference.gpus=[${INFERENCE_GPUS:-0}]
      - --set=learner.gpus=[${LEARNER_GPUS:-1}]
    depends_on: {<<: *basics, pod: *started, learner: *started}
    healthcheck:
      <<: *health
      test: [CMD, sh, /opt/rollstream/deploy/entrypoint.sh, health, server]

  scorer:
    <<: [*sandbox, *role]
    command: [rollstream, worker, scorer, *config]
    healthcheck:
      <<: *health
      test: [CMD, sh, /opt/rollstream/deploy/entrypoint.sh, health, scorer]

  rollout:
    <<: [*sandbox, *role]
    command: [rollstream, worker, rollout, *config]
    depends_on: {<<: *basics, vllm: *started, scorer: *started}
    healthcheck:
      <<: *health
      test: [CMD, sh, /opt/rollstream/deploy/entrypoint.sh, health, rollout]

  dashboard:
    <<: *role
    command: [rollstream, dashboard, *config, --host, 0.0.0.0, --port, "8400"]
    environment:
      <<: *environment
      ROLLSTREAM_PUBLISHED_ADDRESS: 127.0.0.1:${DASHBOARD_PORT:-8400}
    ports: ["127.0.0.1:${DASHBOARD_PORT:-8400}:8400"]
    # The check has no token, so a refusal also shows that the dashboard is up.
    healthcheck:
      <<: *health
      test:
        - CMD
        - python3
        - -Ic
        - import http.client as h; c = h.HTTPConnection("127.0.0.1:8400"); c.request("GET", "/"); assert c.getresponse().status in (200, 403)

  # For `docker compose up -d tinker`, in place of the training services. See docs/tinker.md.
  tinker:
    <<: *role
    profiles: [tinker]
    # On this address it does not start without TINKER_API_KEY.
    command: [rollstream, tinker, &tinker "${TINKER_CONFIG:-tinker.toml}", --port, "8500", --set=tinker.host=0.0.0.0]
    environment:
      <<: *environment
      TINKER_API_KEY:
      ROLLSTREAM_CONFIG: *tinker
      ROLLSTREAM_PUBLISHED_ADDRESS: 127.0.0.1:${TINKER_PORT:-8500}
    ports: ["127.0.0.1:${TINKER_PORT:-8500}:8500"]
    deploy: *devices
    ulimits: {memlock: -1}
    shm_size: ${SHM_SIZE:-80gb}
    healthcheck:
      <<: *health
      test: [CMD, sh, /opt/rollstream/deploy/entrypoint.sh, health, tinker, learner, server]

  # For `docker compose run --rm cli rollstream ...`. The profile keeps `up` from starting it.
  cli:
    <<: [*sandbox, *role]
    profiles: [cli]
    restart: "no"

volumes:
  cache:
  redis:
