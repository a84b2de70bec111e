# One GPU, with weights handed over by CUDA IPC:
#
#   docker compose -f docker-compose.yml -f docker-compose.one-gpu.yml up -d
#
# IPC needs shared IPC and PID namespaces. It also makes vLLM unpickle what it is sent, so vLLM
# stays on loopback, and all that call it share its network.

x-in-pod: &in-pod
  network_mode: service:pod
  # A process is known by its host name and id, and sharing a network shares the host name.
  pid: service:pod
  depends_on:
    pod: {condition: service_started}

x-on-gpu: &on-gpu
  <<: *in-pod
  ipc: service:pod

services:
  # Only holds the namespaces and /dev/shm, so that the others can restart one at a time.
  pod:
    image: redis:7.4-bookworm
    entrypoint: [sleep, infinity]
    user: nobody
    init: true
    restart: unless-stopped
    security_opt: ["no-new-privileges:true"]
    ipc: shareable
    shm_size: ${SHM_SIZE:-40gb}

  learner:
    <<: *on-gpu
    command:
      - rollstream
      - learner
      - ${ROLLSTREAM_CONFIG:-config.toml}
      - --set=inference.engine=vllm
      - --set=inference.transport=ipc
      - --set=inference.host=127.0.0.1
      - --set=inference.gpus=[${SHARED_GPU:-0}]
      - --set=learner.gpus=[${SHARED_GPU:-0}]

  vllm:
    <<: *on-gpu
    command:
      - rollstream
      - serve
      - ${ROLLSTREAM_CONFIG:-config.toml}
      - --set=inference.engine=vllm
      - --set=inference.transport=ipc
      - --set=inference.host=127.0.0.1
      - --set=inference.gpus=[${SHARED_GPU:-0}]
      - --set=learner.gpus=[${SHARED_GPU:-0}]

  rollout: *in-pod
