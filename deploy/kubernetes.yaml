# One run, with weights sent over NCCL. docs/deployment.md has the steps: it needs your image, the
# secret `rollstream`, and your project on the volume `project`. Give each run a namespace.
#
# It is one list so that the roles can share their settings through YAML anchors.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: project}
    spec:
      # Config, data, run folder and model cache. The file system must support flock.
      accessModes: [ReadWriteMany]
      resources: {requests: {storage: 200Gi}}

  - apiVersion: v1
    kind: Service
    metadata: {name: redis}
    spec:
      selector: &redis {app: rollstream, role: redis}
      ports: [{port: 6379}]

  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: redis}
    spec:
      serviceName: redis
      selector: {matchLabels: *redis}
      template:
        metadata: {labels: *redis}
        spec:
          <<: &pod
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              runAsGroup: 1000
              fsGroup: 1000
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile: {type: RuntimeDefault}
          terminationGracePeriodSeconds: 60
          containers:
            - name: redis
              image: redis:7.4-bookworm
              securityContext: &unprivileged
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              command:
                - sh
                - -c
                - |
                  umask 077
                  exec redis-server - <<END
                  requirepass $REDISCLI_AUTH
                  dir /data
                  appendonly yes
                  save ""
                  maxmemory-policy noeviction
                  lua-time-limit 600000
                  END
              env:
                - name: REDISCLI_AUTH
                  valueFrom: &password {secretKeyRef: {name: rollstream, key: REDIS_PASSWORD}}
              resources: {requests: {cpu: "1", memory: 4Gi}}
              volumeMounts: [{name: data, mountPath: /data}]
              readinessProbe:
                exec: {command: [sh, -c, redis-cli ping | grep -q PONG]}
                timeoutSeconds: 15
                failureThreshold: 40
      volumeClaimTemplates:
        - metadata: {name: data}
          spec:
            accessModes: [ReadWriteOnce]
            resources: {requests: {storage: 20Gi}}

  # A Job, since the learner exits with 0 when the run is finished.
  - apiVersion: batch/v1
    kind: Job
    metadata: {name: learner}
    spec:
      backoffLimit: 20
      # A second learner would be refused while the first still writes its checkpoint.
      podReplacementPolicy: Failed
      template:
        metadata: {labels: &learner {app: rollstream, role: learner}}
        spec:
          <<: *pod
          restartPolicy: OnFailure
          # Longer than learner.timeout.
          terminationGracePeriodSeconds: 660
          volumes: &volumes
            - {name: project, persistentVolumeClaim: {claimName: project}}
            # The learner's holds two to four snapshots, each of 2 GB for a billion parameters.
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 80Gi}}
          containers:
            - <<: &role
                image: rollstream:0.2.0
                securityContext: *unprivileged
                envFrom: [{secretRef: {name: rollstream}}]
                env:
                  - {name: REDIS_PASSWORD, valueFrom: *password}
                  - {name: ROLLSTREAM_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379"}
                  - {name: ROLLSTREAM_CONFIG, value: config.toml}
                  - {name: HOME, value: /project/.cache}
                volumeMounts:
                  - {name: project, mountPath: /project}
                  - {name: shm, mountPath: /dev/shm}
              name: learner
              args:
                - rollstream
                - learner
                - $(ROLLSTREAM_CONFIG)
                - --set=inference.transport=nccl
                - --set=inference.host=0.0.0.0
                # Leaves none of this pod's GPUs to servers.
                - --set=inference.replicas=0
                - --set=learner.gpus=[]
              resources:
                requests: {cpu: "4", memory: 32Gi}
                limits: {nvidia.com/gpu: 1}
              # No liveness probes: they would restart every role while Redis is away.
              readinessProbe:
                <<: &probe {periodSeconds: 15, timeoutSeconds: 15}
                exec: {command: [sh, /opt/rollstream/deploy/entrypoint.sh, health, learner, syncer]}

  # No Service: each server registers its pod's address in Redis.
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: vllm}
    spec:
      replicas: 1
      strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
      selector: {matchLabels: &vllm {app: rollstream, role: vllm}}
      template:
        metadata: {labels: *vllm}
        spec:
          <<: *pod
          # Longer than run.drain_timeout.
          terminationGracePeriodSeconds: &drain 90
          volumes: *volumes
          containers:
            - <<: *role
              name: vllm
              args:
                - rollstream
                - serve
                - $(ROLLSTREAM_CONFIG)
                - --set=inference.engine=vllm
                - --set=inference.transport=nccl
                - --set=inference.host=0.0.0.0
                - --set=inference.port=8000
                - --set=inference.replicas=1
                # All of this pod's GPUs: as many as inference.tensor_parallel.
                - --set=inference.gpus=[0]
                - --set=learner.gpus=[]
              resources:
                requests: {cpu: "3", memory: 16Gi}
                limits: {nvidia.com/gpu: 1}
              readinessProbe:
                <<: *probe
                exec: {command: [sh, /opt/rollstream/deploy/entrypoint.sh, health, server]}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: rollout}
    spec:
      replicas: 1
      selector: {matchLabels: &rollout {app: rollstream, role: rollout}}
      template:
        metadata: {labels: *rollout}
        spec:
          <<: *pod
          terminationGracePeriodSeconds: *drain
          volumes: *volumes
          containers:
            - <<: *role
              name: rollout
              args: [rollstream, worker, rollout, $(ROLLSTREAM_CONFIG)]
              resources: {requests: {cpu: "1", memory: 2Gi}}
              readinessProbe:
                <<: *probe
                exec: {command: [sh, /opt/rollstream/deploy/entrypoint.sh, health, rollout]}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: scorer}
    spec:
      replicas: 1
      selector: {matchLabels: &scorer {app: rollstream, role: scorer}}
      template:
        metadata: {labels: *scorer}
        spec:
          <<: *pod
          terminationGracePeriodSeconds: *drain
          volumes: *volumes
          containers:
            - <<: *role
              name: scorer
              args: [rollstream, worker, scorer, $(ROLLSTREAM_CONFIG)]
              resources: {requests: {cpu: "2", memory: 2Gi}}
              readinessProbe:
                <<: *probe
                exec: {command: [sh, /opt/rollstream/deploy/entrypoint.sh, health, scorer]}

  # For `kubectl cp`, and for `kubectl exec` of enqueue, status and the dashboard.
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: cli}
    spec:
      replicas: 1
      selector: {matchLabels: &cli {app: rollstream, role: cli}}
      template:
        metadata: {labels: *cli}
        spec:
          <<: *pod
          terminationGracePeriodSeconds: 1
          volumes: *volumes
          containers:
            - <<: *role
              name: cli
              command: [sleep, infinity]
              resources: {requests: {cpu: 100m, memory: 1Gi}}

  # Nothing reaches any of these pods, except as the policies below allow.
  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: closed}
    spec:
      podSelector: {matchLabels: &all {app: rollstream}}
      policyTypes: [Ingress]

  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: redis}
    spec:
      podSelector: {matchLabels: *redis}
      policyTypes: [Ingress]
      ingress:
        - from: [{podSelector: {matchLabels: *all}}]
          ports: [{port: 6379}]

  # A server's routes need its secret, but NCCL checks no peer. It picks its own ports, both ways.
  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: vllm}
    spec:
      podSelector: {matchLabels: *vllm}
      policyTypes: [Ingress]
      ingress:
        - from: [{podSelector: {matchLabels: *learner}}]
        - from: [{podSelector: {matchLabels: *rollout}}]
          ports: [{port: 8000}]

  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: learner}
    spec:
      podSelector: {matchLabels: *learner}
      policyTypes: [Ingress]
      ingress:
        - from: [{podSelector: {matchLabels: *vllm}}]
