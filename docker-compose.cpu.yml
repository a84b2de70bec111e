# No GPU: the embedded server in vLLM's place, with weights passed through the run folder.
#
#   docker compose -f docker-compose.yml -f docker-compose.cpu.yml up -d

x-cpu: &cpu
  image: ${COMPOSE_PROJECT_NAME}-cpu

services:
  image:
    <<: *cpu
    build:
      args:
        BASE_IMAGE: python:3.12-slim-bookworm
        TORCH_INDEX: https://download.pytorch.org/whl/cpu

  pod: !reset null

  learner:
    <<: *cpu
    deploy: !reset null
    ulimits: !reset null
    network_mode: !reset null
    pid: !reset null
    ipc: !reset null
    depends_on: {pod: !reset null}
    command:
      - rollstream
      - learner
      - ${ROLLSTREAM_CONFIG:-config.toml}
      - --set=inference.engine=embedded
      - --set=inference.transport=disk
      - --set=inference.gpus=[]
      - --set=learner.gpus=[]

  vllm:
    <<: *cpu
    deploy: !reset null
    ulimits: !reset null
    network_mode: !reset null
    pid: !reset null
    ipc: !reset null
    depends_on: {pod: !reset null}
    command:
      - rollstream
      - serve
      - ${ROLLSTREAM_CONFIG:-config.toml}
      - --set=inference.engine=embedded
      - --set=inference.transport=disk
      - --set=inference.host=0.0.0.0
      - --set=inference.gpus=[]
      - --set=learner.gpus=[]

  tinker:
    <<: *cpu
    deploy: !reset null
    ulimits: !reset null

  scorer: *cpu
  rollout: *cpu
  dashboard: *cpu
  cli: *cpu
